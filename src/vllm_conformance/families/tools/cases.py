"""The answers that are forced, and the forms in which each is asked for. A case is a list of scripts."""

from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.forced_calls import TAG, Forced, script
from vllm_conformance.checks.steering import thinking
from vllm_conformance.contract.target import CHAT_OPENING, OVERWHELMING_BIAS, Target
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.request import Request

_TOKENS_A_CHUNK = 7
# The first is in every fixed case: an escape, a brace that closes nothing, and a character of two bytes.
_AWKWARD = ['é"}', "a\nb", "\\", " a ", "", "好", '{"name": "x"}', "1", "null"]
_awkward_arguments: st.SearchStrategy[dict[str, Any]] = st.fixed_dictionaries(
    {"x": st.sampled_from(_AWKWARD)},
    optional={"y": st.integers(-9, 2**40), "z": st.sampled_from([[1, {"a": None}], {"b": [True]}, 0.5])},
)


@st.composite
def one_call(draw: st.DrawFn, target: Target) -> list[Request]:
    """Its keys are not in alphabetical order, which a server must keep."""
    said = "".join(word.text for word in draw(words(target, draw(st.integers(1, 6)))))
    return [script(target, [{"y": draw(st.integers(1, 999)), "x": said.strip()}])]


@st.composite
def plain_and_rich(draw: st.DrawFn, target: Target) -> list[Request]:
    """One call alone, and then several after reasoning and text. A drawn case may lack either."""
    thought, word = draw(words(target, 2, 1))
    usually = st.sampled_from([True, False])
    arguments = [draw(_awkward_arguments), *draw(st.lists(st.just({}) | _awkward_arguments, min_size=1, max_size=2))]
    content, reasoning = (CHAT_OPENING + word.text) * draw(usually), thought.text * draw(usually)
    return [*draw(one_call(target)), script(target, arguments, content, reasoning)]


def without_ids(request: Request) -> Request:
    """Its logprobs are still labelled with ids."""
    return request.with_extra(return_token_ids=None)


def whole_and_streamed(forced: Forced) -> list[Request]:
    return [forced.request, forced.request.streamed(usage=True)]


def _in_wide_chunks(request: Request, target: Target) -> Request:
    can = target.frontend == "python" and target.is_at_least("0.27")
    return request.with_params(stream_interval=_TOKENS_A_CHUNK if can else None).streamed(usage=True)


def _twice(request: Request, target: Target) -> Request:
    """Each choice needs a parser of its own."""
    return request.with_params(n=2, temperature=0.01) if target.has("n") and target.has("sampling") else request


def counted_forms(forced: Forced, target: Target) -> list[Request]:
    """With and without ids and usage, and cut inside the call."""
    request = forced.request.with_params(logprobs=0)
    forms = [request, request.streamed(usage=True), without_ids(request).streamed()]
    if len(forced.calls) > 1:
        return forms
    listing = request.with_params(logprobs=min(2, target.max_logprobs))
    cut = request.with_params(max_tokens=len(forced.ids) // 2)
    return [
        *forms,
        without_ids(listing),
        without_ids(_in_wide_chunks(listing, target)),
        forced.request.streamed(),
        cut,
        cut.streamed(usage=True),
    ]


def parsed_forms(forced: Forced, target: Target) -> list[Request]:
    """The streams that clients send most have neither ids nor logprobs."""
    request = forced.request
    if len(forced.calls) > 1:
        return [request, without_ids(request).streamed(), _in_wide_chunks(request, target)]
    return [request, _twice(request, target).streamed()]


def hidden_forms(forced: Forced) -> list[Request]:
    """In pairs, whole and streamed: with the first tag as one token, and spelled in pieces. With `include_reasoning`
    off a grammar acts at once, although the prompt asks for reasoning."""
    hidden = without_ids(thinking(forced.request, True)).with_params(include_reasoning=False, logprobs=0)
    spellings = [hidden]
    if forced.tokens[0].text == TAG and "logit_bias" in hidden.params:
        bias = hidden.params["logit_bias"] | {str(forced.tokens[0].id): -OVERWHELMING_BIAS}
        spellings.append(hidden.with_params(logit_bias=bias))
    return [form for request in spellings for form in (request, request.streamed())]
