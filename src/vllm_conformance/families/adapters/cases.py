"""One request under each policy. A case names an adapter as `model`, by its name in `Target.adapters`."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.prefixes import cacheable_length
from vllm_conformance.strategies.tokens import long_text, real_text, text_requests, words
from vllm_conformance.wire.request import NEUTRAL, Request, Route

_PROBE_TOKENS = 10
_FEW_IDS = 5
_ROLLOUTS, _ROLLOUT_TOKENS = 8, 32


@st.composite
def _probe_params(draw: st.DrawFn, target: Target) -> dict[str, Any]:
    """The output is forced, so that two answers can be compared at every position, however unlike they are."""
    (word,) = draw(words(target, 1))
    params = GREEDY | scored(target, 5) | {"max_tokens": _PROBE_TOKENS}
    if target.has("logit_bias"):
        return params | {"logit_bias": {str(word.id): OVERWHELMING_BIAS}}
    if target.leaks_masks:
        return params
    # In processed logprobs one id would leave nothing to compare. Among a few, every policy scores the same ones.
    allowed = draw(words(target, _FEW_IDS)) if target.mode.processed else [word]
    return params | {"allowed_token_ids": [each.id for each in allowed]}


def _under_each_policy(target: Target, request: Request) -> list[Request]:
    return [request, *(request.with_extra(model=name) for name in target.adapters)]


@st.composite
def short(draw: st.DrawFn, target: Target) -> list[Request]:
    return _under_each_policy(target, Request("generate", draw(real_text(target, 6, 24)), draw(_probe_params(target))))


@st.composite
def cacheable(draw: st.DrawFn, target: Target) -> list[Request]:
    prompt = draw(long_text(target, cacheable_length(target) if target.has("prefix_cache") else 16))
    return _under_each_policy(target, Request("generate", prompt, draw(_probe_params(target))))


@st.composite
def conversation(draw: st.DrawFn, target: Target) -> list[Request]:
    """For chat, from which the requests for the other routes follow; for generate where there is no chat."""
    request = draw(text_requests(target, target.routes[-1]))
    return _under_each_policy(target, request.with_params(**draw(_probe_params(target))))


@st.composite
def with_rollouts(draw: st.DrawFn, target: Target) -> list[Request]:
    """Sampled outputs too, for the reference to score: on each route, and after more than a KV block of prompt."""
    long = min(cacheable_length(target), target.context_length - _ROLLOUT_TOKENS)
    routes: list[Route] = [*target.routes, "completions"] if target.has("completions") else target.routes
    asked = [draw(text_requests(target, routes[nth % len(routes)], nth)) for nth in range(_ROLLOUTS - 1)]
    asked.append(Request("generate", draw(long_text(target, long))))
    params = NEUTRAL | scored(target, 0) | {"max_tokens": _ROLLOUT_TOKENS}
    rollouts = [each.with_params(**params) for each in asked]
    if target.has("prompt_logprobs"):
        rollouts[0] = rollouts[0].with_params(prompt_logprobs=0)
    return [*draw(short(target)), *(each for rollout in rollouts for each in _under_each_policy(target, rollout))]


def is_a_rollout(request: Request) -> bool:
    """Not by its temperature, since some servers get only greedy requests."""
    return request.params.get("max_tokens") == _ROLLOUT_TOKENS


def probes_in(case: Sequence[Request]) -> list[Request]:
    return [request for request in case if not is_a_rollout(request)]


def rollouts_in(case: Sequence[Request]) -> dict[str | None, list[Request]]:
    """A batch for each `model`."""
    batches: dict[str | None, list[Request]] = {}
    for request in case:
        if is_a_rollout(request):
            batches.setdefault(request.extra.get("model"), []).append(request)
    return batches
