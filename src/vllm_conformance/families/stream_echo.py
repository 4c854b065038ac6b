"""`stream.echo`: completions that repeat their prompt, which is how evaluation harnesses score a text."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.agreement import weighed_difference
from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.contract.expect import Violation, expect
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import MASKED, Reply
from vllm_conformance.wire.request import Request

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@st.composite
def echoes(draw: st.DrawFn, target: Target) -> list[Request]:
    """First generate's scores of the prompt and the output. Then completions of them, each whole and streamed."""
    word, *said = draw(words(target, 1 + draw(st.integers(6, 7))))
    params = GREEDY | target.confining([word.id]) | scored(target, 0) | {"max_tokens": draw(st.integers(3, 6))}
    control = target.saying("generate", said).with_params(**params, prompt_logprobs=0)
    by_ids = target.saying("completions", said).with_params(**params, echo=True).with_extra(return_token_ids=None)
    as_text = by_ids.with_extra(prompt="".join(each.text for each in said), return_tokens_as_token_ids=None)
    as_text = as_text.with_params(add_special_tokens=False)
    batch = [
        as_text,
        as_text.with_params(max_tokens=0, logprobs=min(2, target.max_logprobs)),
        as_text.with_params(max_tokens=1, logprobs=None),
        as_text.with_params(echo=None),
        by_ids.with_params(max_tokens=0),
        by_ids.with_params(max_tokens=2, logprobs=min(2, target.max_logprobs)).with_extra(return_token_ids=True),
    ]
    return [control, *batch, *(each.streamed(usage=True) for each in batch if target.has("streams"))]


def expect_echoes(control: Reply, replies: Sequence[Reply], target: Target) -> None:
    if not (control.only and set(control.only.token_ids) == set(control.request.favoured_ids)):
        return  # The `sampling.` clauses report an output that was not forced.
    comparisons: list[Comparison] = []
    for reply in replies:
        if not expect(reply).equal("choice indexes", observed=reply.indexes, expected=[0]):
            continue
        (choice,) = (reply.stream.joined() if reply.stream else reply.document)["choices"]
        echo, prompt = reply.request.params.get("echo", False), control.prompt_ids
        ids = prompt * echo + control.only.token_ids[:1] * reply.request.params["max_tokens"]
        # Some tokenizers begin a text with a marker of their own.
        same_ids = reply.usage is not None and reply.usage.prompt_tokens == len(prompt)
        if _expect_text(reply, choice["text"], ids, target) and same_ids and "logprobs" in reply.request.params:
            columns = {name: (choice.get("logprobs") or {}).get(name) or [] for name in _COLUMNS}
            if _expect_columns(reply, columns, ids, target):
                due = [*control.prompt_positions * echo, *control.only.positions]
                pairs = zip(columns["token_logprobs"][echo:], due, strict=False)
                rows = [[weighed_difference(value, position.own.logprob)] for value, position in pairs]
                comparisons.append(Comparison(reply, control, rows, repeats=len(rows) * bool(comparisons)))
    if control.prompt_positions:
        expect_close("echoed logprobs against generate's", comparisons, target.tolerance)


def _spelled(ids: Sequence[int], target: Target) -> list[str]:
    texts = {word.id: word.text.strip() for word in target.words}
    return [texts[each] for each in ids]


def _expect_text(reply: Reply, text: str, ids: list[int], target: Target) -> bool:
    due = _spelled(ids, target)
    # With `return_token_ids`, vLLM leaves the prompt out of the text on purpose.
    only_new = reply.request.asks_for_ids and text.split() == due[-reply.request.params["max_tokens"] :]
    return expect(reply).that("text", only_new or text.split() == due, expected=" ".join(due), observed=repr(text))


def _expect_columns(reply: Reply, columns: dict[str, list[Any]], ids: list[int], target: Target) -> bool:
    check, tokens = expect(reply), columns["tokens"]
    if not all(check.equal(f"number of {name}", observed=len(columns[name]), expected=len(ids)) for name in _COLUMNS):
        return False
    labelled = reply.exchange.request.get("return_tokens_as_token_ids")
    due = [f"token_id:{each}" for each in ids] if labelled else _spelled(ids, target)
    if not check.equal("tokens", observed=[each.strip(" \u2581") for each in tokens], expected=due):
        return False
    # Offsets mean something only where the tokens spell out the text, spaces included.
    if all(each.startswith(" ") for each in tokens):
        due_offsets = [0, *accumulate(map(len, tokens[:-1]))]
        check.equal("text_offset", observed=columns["text_offset"], expected=due_offsets)
    values, listed = columns["token_logprobs"], columns["top_logprobs"]
    unscored = [nth for nth, value in enumerate(values) if value is None or value <= MASKED or not listed[nth]]
    if not check.equal("places without a logprob", observed=unscored, expected=[0] * ("echo" in reply.request.params)):
        return False
    own = [top and top.get(token) for token, top in zip(tokens, listed, strict=True)]
    return not labelled or check.equal("each token's value in top_logprobs", observed=own, expected=values)


@symptom("streamed-echo-offsets-restart")
def _offsets_restart(reply: Reply, violation: Violation, target: Target) -> bool:
    """The first chunk's are right, and all later ones lack exactly the prompt's length."""
    if not (reply.stream and reply.request.params.get("echo")):
        return False
    first = len(next(piece["logprobs"]["tokens"] for piece in reply.stream.pieces[0] if piece.get("logprobs")))
    prompt = len(reply.request.extra.get("prompt", ""))
    return bool(violation.observed == [due - prompt * (nth >= first) for nth, due in enumerate(violation.expected)])


@symptom("streamed-echo-unscored")
def _prompt_unscored(reply: Reply, violation: Violation, target: Target) -> bool:
    params = reply.request.params
    return bool(reply.stream and params.get("echo") and 0 < params["max_tokens"] == violation.observed)
