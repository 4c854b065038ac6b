"""clauses.md, from the suites."""

from itertools import groupby

from generators.markdown import joined, table
from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.auditing.rules import RULES
from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.judging.clients.contract import client_clause, shipped
from vllm_conformance.results.answer.topics import OF_FEATURES
from vllm_conformance.runner.suites import all_clauses

INTRODUCTION = """\
# Clauses

A clause is one rule that a server must keep. To check only some, name them or their family, as in
`--only finish.stop-id,stream`. `python docs/generate.py` makes this page from the suites.

**If it breaks** gives the harm and what you would meet. The harm is `silent` (wrong training data with no error),
`loud` (an error or a crash) or `cosmetic` (nothing that a trainer uses changes). It sets the order of a report, and a
cosmetic failure still fails the run. A finding can differ from its clause: a refused request is loud in any clause.

**Needs** names the features that a clause takes. Without one of them it is `not-applicable`, and the report says why.
A clause marked *disrupts* pauses or changes the server, and one marked *may kill* sends inputs that have killed some
release. With `--url`, both run only if you give `--disruptive`. A clause marked *all replies* sends nothing itself, and
checks the replies to the run's other requests.

| Term | Meaning |
| --- | --- |
| generate, chat, completions | The routes `/inference/v1/generate`, `/v1/chat/completions` and `/v1/completions`. |
| render, derender | The routes that turn a chat into a generate request, and generate's reply into a chat reply. |
| alternatives | The top logprobs that a reply lists at each position. |
| the reference | The same model, run in transformers. |
| the same answer | The same tokens and logprobs, apart from what rounding can explain. |
| near-tie | Two tokens or experts whose scores are so close that rounding can decide between them. |
| cold cache | A prefix cache that holds no part of the prompt. |"""

FAMILIES = {
    "shape": "Replies are well formed, and their counts and ids agree.",
    "logprobs": "The logprobs are all there, belong to the right tokens, and follow the server's logprobs mode.",
    "finish": "An output ends exactly when it should, and says why.",
    "sampling": "Each sampling parameter takes effect, and nothing else changes what is sampled.",
    "stream": "A streamed answer is the same answer, in pieces.",
    "isolation": "A request's answer does not depend on other requests, now or earlier.",
    "rollout": "The rules still hold at a trainer's sizes. Most of these need `--profile deep` or `nightly`.",
    "chat": "Chat returns the tokens that a trainer asks for, and they carry over from turn to turn.",
    "tools": "Tool calls lose no token and say how they ended, and structured outputs obey their grammar.",
    "render": "Every route turns the same input into the same token ids.",
    "routing": "For a mixture of experts (MoE), `routed_experts` says which experts really served each token.",
    "reference": "The logprobs are those that transformers computes. This finds a server that is consistently wrong.",
    "lifecycle": "Aborts, pauses, sleep and reloads lose nothing and leave nothing stale.",
    "weights": "A server that was updated to a checkpoint answers like one that was started on it.",
    "adapters": "A request that names a LoRA adapter gets that adapter, and no other request does.",
    "errors": "A bad request is refused with a reason, and the server goes on answering.",
    "client": "One of these runs when you name its client with `--client`. Its harm depends on what breaks.",
    "audit": "Only [`audit`](audit.md) has these, for saved rollouts. It also checks "
    + ", ".join(f"`{each}`" for each in RULES)
    + ".",
}


def needs(clause: Clause) -> str:
    mark = {Phase.DISRUPTIVE: "*disrupts*", Phase.LETHAL: "*may kill*"}.get(clause.phase, "")
    if clause.reads_traffic and not clause.fed_by and clause.family != "audit":
        mark = "*all replies*"
    return ", ".join(filter(None, [mark, *(each for each in clause.needs if each != "disruption")]))


def row(clause: Clause) -> list[str]:
    harm = "" if clause.family == "client" else f"**{clause.harm}**: "
    return [f"`{clause.id}`", clause.rule, f"{harm}{clause.effect}.", needs(clause)]


def how_to_get(clauses: list[Clause]) -> str:
    features: dict[str, list[str]] = {}
    for name, topic in OF_FEATURES.items():
        if topic.remedy and name != "disruption" and any(name in each.needs for each in clauses):
            features.setdefault(topic.remedy.removeprefix("give "), []).append(name)
    return table(["Need", "Comes with"], [[", ".join(names), f"`{remedy}`"] for remedy, names in features.items()])


def page() -> str:
    clauses = [*all_clauses(), *map(client_clause, shipped()), *(each.clause() for each in INSPECTORS)]
    parts = [INTRODUCTION, "The run detects most features on the server. These depend on you too:", how_to_get(clauses)]
    for family, members in groupby(clauses, lambda clause: clause.family):
        rows = [*map(row, members)]
        parts += [f"## {family}", FAMILIES[family], table(["Clause", "Rule", "If it breaks", "Needs"], rows)]
    return joined(parts)
