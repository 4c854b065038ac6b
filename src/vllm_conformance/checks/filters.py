"""What `top_k`, `top_p` and `min_p` permit at one position, from the scores listed in the same reply.

Everything goes by value, never by rank, since bfloat16 scores often tie. Every bound errs towards permitting.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import MASKED, Completion, Position
from vllm_conformance.wire.table import Flags
from vllm_conformance.wire.traces import TRACE

LOWEST_TEMPERATURE = 0.01
_LARGEST_VOCABULARY = 2**19


@dataclass(frozen=True)
class View:
    """Scores as the sampler saw them after the temperature, up to a constant."""

    own: float
    listed: list[float]
    """Best first, the sampled token included."""
    floor: float
    """No token that is not listed scores more."""
    slack: float
    normalised: bool
    """The scores are logprobs over the whole vocabulary, before any filter."""
    log_unlisted: float = math.inf
    """The tokens that are not listed have no more mass than this together."""

    @property
    def unmasked(self) -> list[float]:
        return [value for value in self.listed if value > MASKED]


def is_about_one(temperature: float) -> bool:
    return 0.998 < temperature <= 1


def view(completion: Completion, position: Position, target: Target) -> View:
    """For a completion in `with_known_scores`."""
    temperature = max(completion.params["temperature"], LOWEST_TEMPERATURE)
    scale = 1.0 if target.mode.processed else 1 / temperature
    others = [score.logprob for score in position.alternatives[1:]]
    log_unlisted = math.inf
    if others and temperature <= 1 and not (target.mode.processed or target.mode.logits):
        # Their raw mass is what the list leaves, and cooling shrinks each by more than it does the last one listed.
        left = 1 - sum(math.exp(min(value, 0)) for value in (position.own.logprob, *others))
        log_unlisted = math.log(max(left, 0) + target.tolerance.slack) + min(others) * (scale - 1)
    return View(
        own=position.own.logprob * scale,
        listed=sorted((value * scale for value in (position.own.logprob, *others)), reverse=True),
        floor=min(others, default=math.inf) * scale,
        slack=target.tolerance.slack * max(1.0, 1 / temperature),
        normalised=is_about_one(temperature) and not target.mode.processed and not target.mode.logits,
        log_unlisted=log_unlisted,
    )


def with_known_scores(completions: Iterable[Completion], target: Target) -> Iterator[Completion]:
    """Those whose listed scores are the ones the sampler used, apart from the temperature and the filters."""
    for completion in completions:
        usable = "temperature" in completion.params and {"logprob_token_ids", TRACE}.isdisjoint(completion.params)
        if usable and (target.mode.processed or completion.request.leaves_scores_alone):
            yield completion


def beyond_top_k(value: float, scores: View, top_k: int) -> bool:
    return sum(other > value + scores.slack for other in scores.listed) >= top_k


def below_min_p(value: float, scores: View, min_p: float) -> bool:
    return value < scores.listed[0] + math.log(min_p) - scores.slack


def beyond_top_p(value: float, scores: View, top_p: float, top_k: int, min_p: float = 0.0) -> bool:
    """A token is kept only while the better ones fall short of `top_p`."""
    best = scores.listed[0]
    better = sum(math.exp(other - best) for other in scores.listed if other > value + scores.slack)
    return better > top_p * _most_mass(scores, top_k, min_p) * math.exp(min(scores.slack, 50))


def _most_mass(scores: View, top_k: int, min_p: float) -> float:
    """An upper bound on the mass that reached `top_p`, in units of the best token's."""
    unmasked, best = scores.unmasked, scores.listed[0]
    listed = sum(math.exp(value - best) for value in unmasked)
    masked = scores.floor <= MASKED
    each_unseen = math.exp(min(unmasked[-1] if masked else scores.floor, best) - best)
    bounds = [listed + _LARGEST_VOCABULARY * each_unseen, listed + math.exp(min(scores.log_unlisted - best, 50))]
    if scores.normalised:
        bounds.append(math.exp(min(-best, 50)))
    if top_k > 0 and masked:
        # Ties at the edge let a few more than k through.
        bounds.append(listed + max(2 * top_k - len(unmasked), 0) * each_unseen)
    elif top_k > 0 and beyond_top_k(scores.floor, scores, top_k):
        bounds.append(sum(math.exp(value - best) for value in unmasked if not beyond_top_k(value, scores, top_k)))
    if min_p > 0 and not masked and below_min_p(scores.floor, scores, min_p):
        bounds.append(sum(math.exp(value - best) for value in unmasked if not below_min_p(value, scores, min_p)))
    return min(bounds)


def _may_reach_an_edge(completion: Completion, target: Target) -> Flags:
    """False where no filter can be seen to remove even the worst token listed. In a long output that is most places."""
    params, table = completion.params, completion.table
    scores = np.column_stack([table.own.logprobs, table.alternatives.logprobs[:, 1:]])
    scores /= 1.0 if target.mode.processed else max(params["temperature"], LOWEST_TEMPERATURE)
    best = np.nanmax(scores, axis=1)
    weights = np.exp(scores - best[:, None])
    worst, listed = np.nanmin(weights, axis=1), np.nansum(weights, axis=1)
    least_mass = np.minimum(listed, np.exp(np.minimum(-best, 50)))
    reached: Flags = (worst < params.get("min_p", 0)) | (listed - worst >= params.get("top_p", 1) * least_mass)
    return reached | (table.counts > params["top_k"]) if params.get("top_k", 0) > 0 else reached


def expect_filter(completion: Completion, target: Target, name: str, removes: Callable[[float, View], bool]) -> None:
    """Counts only the positions where the filter visibly removes something."""
    if not completion.params["temperature"] or completion.table.counts.max(initial=0) < 2:
        return
    for index, position in completion.listing(2, among=_may_reach_an_edge(completion, target)):
        scores = view(completion, position, target)
        if not scores.unmasked or not removes(scores.listed[-1], scores):
            continue
        # Processed scores show every survivor; raw ones show only the sampled token to be one.
        worst = scores.unmasked[-1] if target.mode.processed else scores.own
        expect(completion, where=f"position {index}, {name} {completion.params[name]}").that(
            f"token kept by {name}",
            not removes(worst, scores),
            expected=f"one that {name} permits",
            observed=f"one with score {worst:.3f}, when the best are {[round(each, 3) for each in scores.listed[:6]]}",
        )


def most_log_chance(completion: Completion, target: Target) -> float:
    """An upper bound on the log of the chance of drawing exactly this output."""
    total = 0.0
    for position in completion.positions:
        scores = view(completion, position, target)
        best = scores.listed[0]
        total += scores.own - best - math.log(sum(math.exp(value - best) for value in scores.listed))
    return total
