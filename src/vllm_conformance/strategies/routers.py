"""Requests that show what a router does to them."""

from typing import Any

from hypothesis import strategies as st

from vllm_conformance.strategies.sampling import GREEDY, MIXED, sampling_params
from vllm_conformance.strategies.tokens import text_requests, words
from vllm_conformance.target import Target
from vllm_conformance.wire.request import Request, Route

_TURNS = 10  # A router that ignores the session keeps so many together once in 500 tries.

_TOP_LEVEL: dict[Route, dict[str, Any]] = {
    "generate": {"priority": 0, "return_token_ids": True},
    "completions": {"priority": 0, "return_token_ids": True, "return_tokens_as_token_ids": True},
    "chat": {"priority": 0, "return_token_ids": True, "return_tokens_as_token_ids": True, "chat_template_kwargs": {}},
}


def _routes(target: Target) -> list[Route]:
    return [*target.routes, "completions"] if target.has("completions") else target.routes


@st.composite
def conversation(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each turn is one word longer than the last, and they take the routes in turn."""
    said, routes = draw(words(target, 8)) * 2, _routes(target)
    turns = (target.saying(routes[nth % len(routes)], said[: nth + 1]) for nth in range(_TURNS))
    return [turn.with_params(**GREEDY, max_tokens=2, ignore_eos=True) for turn in turns]


@st.composite
def forced_with_every_field(draw: st.DrawFn, target: Target) -> list[Request]:
    """Outputs that are the same on any worker, and whose length, ending or text each parameter changes."""
    opener, word = draw(words(target, 2))
    count = min(2, target.max_logprobs)
    changes: list[dict[str, Any]] = [
        {"n": min(2, target.max_choices), "temperature": 1.0, "logprobs": count, "prompt_logprobs": count},
        {"stop_token_ids": [word.id]},
    ]
    if target.has("stop_strings"):
        changes.append({"stop": [word.text], "include_stop_str_in_output": True, "min_tokens": 1})
    params = GREEDY | target.confining([word.id]) | {"max_tokens": draw(st.integers(3, 6))}
    return [
        target.saying(route, [opener]).with_params(**params | change).with_extra(request_id=f"{route}-{nth}")
        for route in _routes(target)
        for nth, change in enumerate(changes)
    ]


@st.composite
def with_every_parameter(draw: st.DrawFn, target: Target) -> list[Request]:
    """One request for each route. A grammar rules out other parameters, so it gets one of its own."""
    *most, grammar = MIXED
    batch = []
    for route in _routes(target):
        request = draw(text_requests(target, route)).with_extra(**_TOP_LEVEL[route])
        batch += [request.with_params(**draw(sampling_params(target, route, names))) for names in (most, [grammar])]
    return batch
