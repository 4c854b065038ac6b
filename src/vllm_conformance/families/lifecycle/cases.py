"""Requests that last long enough to be interrupted, or that the prefix cache holds."""

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.prefixes import cacheable_length
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.wire.request import Request

_SHORTEST_OUTPUT = 12
_ROOM_FOR_THE_PROMPT = 48


def _lasting(target: Target, seconds: float) -> int:
    """A number of tokens that takes at least about this long, if the context holds them."""
    return min(
        max(round(seconds / target.seconds_per_token), _SHORTEST_OUTPUT), target.context_length - _ROOM_FOR_THE_PROMPT
    )


def _greedy(target: Target, prompt: list[int], max_tokens: int) -> Request:
    return Request("generate", prompt, GREEDY | scored(target, 5) | {"max_tokens": max_tokens})


def endless(target: Target) -> st.SearchStrategy[list[Request]]:
    """It is meant never to reach its end."""
    return real_text(target).map(lambda prompt: [_greedy(target, prompt, _lasting(target, 8))])


@st.composite
def endless_on_each_route(draw: st.DrawFn, target: Target) -> list[Request]:
    (request,) = draw(endless(target))
    said = [target.saying(route, draw(words(target, 2))).with_params(**request.params) for route in target.routes]
    # A template's frame can be long, and before 0.32 chat refuses a `max_tokens` that does not fit beside it.
    limit = min(request.params["max_tokens"], *(target.context_length - len(each.prompt) for each in said))
    return [each.with_params(max_tokens=limit) for each in said]


def pausable(target: Target) -> st.SearchStrategy[list[Request]]:
    return real_text(target).map(lambda prompt: [_greedy(target, prompt, _lasting(target, 0.3))])


def cached(target: Target) -> st.SearchStrategy[list[Request]]:
    """Its blocks are those of every long prompt, so it is most likely cached already."""
    length = cacheable_length(target) if target.has("prefix_cache") else 8
    prefix = target.of_length("generate", length).prompt
    return real_text(target, 1, 4).map(lambda tail: [_greedy(target, prefix + tail, 4)])
