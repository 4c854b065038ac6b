"""`rollout.own-traffic`: the prompts of `--prompts`, with the settings of `--sampling`."""

from hypothesis import strategies as st

from vllm_conformance import Case, Completion, Reply, Server, Target, clause, expect
from vllm_conformance.checks.endings import token_limit


def text_is_verbatim(completion: Completion, target: Target) -> bool:
    """A parser cuts its markers out, which can join two texts into a stop string."""
    parsed = completion.request.route == "chat" and (target.has("reasoning_parser") or "tools" in completion.params)
    return completion.text is not None and not parsed


# The run lays out its cases from the user's lines. It has none of its own.
@clause(
    "rollout.own-traffic",
    cases=lambda target: st.just([]),
    tokens=1000,
    needs=["own_traffic"],
    quiet=True,
    harm="silent",
    effect="your own prompts get outputs that are too short or contain a stop string",
)
def test_own_traffic(server: Server, target: Target, case: Case) -> None:
    """Each of your prompts, sent with your settings, gets outputs of at least one token and at least `min_tokens`, with
    no stop string left in their text. The clauses that check every reply, and the comparison with transformers, cover
    these outputs too."""

    def judge(index: int, reply: Reply) -> None:
        for completion in reply.completions if not (reply.stream and reply.stream.errors) else ():
            params, check = completion.params, expect(completion)
            fewest = min(max(params.get("min_tokens", 0), 1), token_limit(completion, target))
            check.at_least("number of tokens", observed=len(completion.token_ids), limit=fewest)
            may_remain = params.get("min_tokens") or params.get("include_stop_str_in_output")
            if completion.request.stop_strings and text_is_verbatim(completion, target) and not may_remain:
                left = [stop for stop in completion.request.stop_strings if stop in (completion.text or "")]
                check.equal("stop strings in the text", observed=left, expected=[])

    server.feed(case, judge)
