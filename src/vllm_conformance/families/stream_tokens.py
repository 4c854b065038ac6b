"""`stream.every-token`: streams whose every token is known in advance, in each form that a client can ask for.

Each says two words in turn, so a token that is lost, repeated or moved shows in ids, logprobs and text alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.expect import Expectation, expect
from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target, Word
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.streaming import can_stream
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import Request, Route

_SHORTEST, _LONGEST, _OUTLASTING = 28, 300, 40
_TOKENS_A_CHUNK = 3  # An odd number, so that two such chunks differ.
_TEXT = "words in the text"


@dataclass(frozen=True)
class Form:
    ids: bool = True
    logprobs: int | None = 0
    usage: bool = False
    wide_chunks: bool = False
    thinking: bool = True
    """Without it, a reasoning parser puts the text into `content`."""
    choices: int = 1
    outlasts: bool = False
    """A busy server merges chunks. A stream that goes on after the others has enough of them all the same."""


_OF_TEXT = (
    Form(choices=2),
    Form(usage=True, logprobs=2, thinking=False, outlasts=True),
    Form(wide_chunks=True),
    Form(logprobs=None),
    Form(ids=False, outlasts=True),
    Form(ids=False, usage=True, thinking=False, choices=2),
    Form(ids=False, wide_chunks=True),
    Form(ids=False, logprobs=None, thinking=False),
)
_OF_GENERATE = (
    Form(logprobs=None),
    Form(usage=True, outlasts=True),
    Form(ids=False, outlasts=True),
    Form(ids=False, usage=True, choices=2),
    Form(ids=False, wide_chunks=True, logprobs=2),
)
_FORMS: dict[Route, Sequence[Form]] = {"generate": _OF_GENERATE, "chat": _OF_TEXT, "completions": _OF_TEXT}


@st.composite
def alternating_words(draw: st.DrawFn, target: Target) -> list[Request]:
    length = draw(st.integers(_SHORTEST, _LONGEST))
    most = min(target.context_length // 2, target.output_cap or target.context_length)
    cast = cycle(draw(words(target, len(target.words))))
    routes = [*target.routes, *(["completions"] if target.has("completions") and target.has("stop_strings") else [])]
    return [
        _asking(form, target.saying(route, [next(cast)]), target).with_params(
            **_alternating(next(cast), next(cast), target), max_tokens=min(length + _OUTLASTING * form.outlasts, most)
        )
        for route in _FORMS
        if route in routes
        for form in _FORMS[route]
    ]


def _alternating(first: Word, second: Word, target: Target) -> dict[str, Any]:
    """The first word is far ahead, but may not follow itself. A server that cannot be told so repeats that one
    word, so a moved token does not show there."""
    if not (target.has("logit_bias") and target.has("stop_strings")):
        return target.confining([first.id])
    bias = {str(first.id): OVERWHELMING_BIAS, str(second.id): 0.6 * OVERWHELMING_BIAS}
    return {"logit_bias": bias, "bad_words": [first.text * 2]}


def _asking(form: Form, request: Request, target: Target) -> Request:
    request = request.with_params(**GREEDY | scored(target, form.logprobs or 0)).streamed(form.usage)
    several = request.with_params(n=form.choices, temperature=0.5)
    if form.choices > 1 and target.has("n") and target.has("sampling") and can_stream(several, target):
        request = several
    if form.wide_chunks and target.frontend == "python" and target.is_at_least("0.27"):
        request = request.with_params(stream_interval=_TOKENS_A_CHUNK)
    if request.route == "chat" and not form.thinking and target.has("reasoning_parser"):
        request = request.with_params(chat_template_kwargs={"enable_thinking": False})
    if form.logprobs is None:
        request = request.with_params(logprobs=None)
    return request if form.ids else request.with_extra(return_token_ids=None)


def expect_every_token(reply: Reply, completion: Completion, target: Target) -> None:
    texts = {word.id: word.text.strip() for word in target.words}
    favoured = [texts.get(token_id, "") for token_id in completion.request.favoured_ids]
    check, count = expect(completion), completion.params["max_tokens"]
    accounts = dict(_as_words(completion, texts))
    # The `sampling.` clauses report an output that escapes its bias. Its text cannot even be counted.
    is_forced = any(2 * sum(map(tokens.count, favoured)) >= len(tokens) for tokens in accounts.values())
    if not is_forced:
        accounts.pop(_TEXT, None)
    for name, tokens in accounts.items():
        if not check.equal(f"number of {name}", observed=len(tokens), expected=count):
            return
        if is_forced and not _expect_in_turn(check, name, tokens, favoured):
            return
    if accounts and check.equal("finish reason", observed=completion.finish_reason, expected="length"):
        for name, values in _columns(reply, completion):
            check.equal(f"number of {name}", observed=len(values), expected=count)


def _as_words(completion: Completion, texts: dict[int, str]) -> Iterator[tuple[str, list[str]]]:
    """Each account of the output that was asked for."""
    if completion.request.asks_for_ids:
        yield "token ids", [texts.get(each, str(each)) for each in completion.token_ids]
    if "logprobs" in completion.params:
        labels = [position.own.token_id for position in completion.logprobs or ()]
        yield "logprobs", [texts.get(each or 0, str(each)) for each in labels]
    if completion.request.route != "generate":
        yield _TEXT, (completion.text or "").split()


def _expect_in_turn(check: Expectation, name: str, tokens: list[str], favoured: list[str]) -> bool:
    # `bad_words` misses a word that the tokenizer splits when no space precedes it.
    due = list(islice(cycle(favoured[:1] if len(set(tokens)) == 1 else favoured), len(tokens)))
    place = next((nth for nth, pair in enumerate(zip(tokens, due, strict=True)) if pair[0] != pair[1]), 0)
    expected, observed = (f"{' '.join(each[place : place + 6])!r} from position {place}" for each in (due, tokens))
    return check.that(f"order of the {name}", tokens == due, expected=expected, observed=observed)


def _columns(reply: Reply, completion: Completion) -> Iterator[tuple[str, list[Any]]]:
    """Completions has its logprobs as parallel lists, any one of which can lose an item."""
    if reply.stream and completion.request.route == "completions" and "logprobs" in completion.params:
        (choice,) = (each for each in reply.stream.joined()["choices"] if each["index"] == completion.index)
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
            yield name, choice["logprobs"].get(name, [])
