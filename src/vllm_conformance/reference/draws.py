"""Where freely sampled tokens lie in the model's distribution, which shows a filter that nobody asked for."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.filters import LOWEST_TEMPERATURE
from vllm_conformance.reference.jobs import LADDERS, Job, Scores
from vllm_conformance.reference.left_out import Source, is_own
from vllm_conformance.reference.questions import has_grammar
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import NEUTRAL

MOST_DRAWS = 30_000
"""Each takes a sort of the vocabulary. This many show a cut that removes a thousandth of the mass."""
WIDE_TOP_K = 1000
"""From here on, a request's own `top_k` leaves enough of the tail to look at. The figures take no account of it."""
_LONGEST_UNSCORED = 2048
"""Without logprobs, only the draws would pay for the pass."""
_KNOWN_TO_BE_HARMLESS = {*NEUTRAL, "max_tokens", "n", "seed", "logprobs", "ignore_eos", "stop", "stop_token_ids"}
"""One of the user's own lines gives draws only if it sets nothing else."""


class Cut(NamedTuple):
    name: str
    value: float

    def __str__(self) -> str:
        return f"{self.name} {self.value:g}"


CUTS = tuple(Cut(name, value) for name, ladder in LADDERS.items() for value in ladder)


@dataclass(frozen=True)
class Draws:
    """Tokens of one output, by the reference at the request's temperature. Each array has an entry for each token."""

    source: Completion
    places: NDArray[np.int64]
    """In the output."""
    rank: NDArray[np.float64]
    """1 is the best."""
    probability: NDArray[np.float64]
    likelier: NDArray[np.float64]
    """The mass of the tokens that are more likely."""
    ratio: NDArray[np.float64]
    """The probability over the best token's."""
    removed: NDArray[np.float64]
    """The mass that each of `CUTS` would remove."""

    def beyond(self, cut: Cut) -> NDArray[np.bool_]:
        """Whether that filter would have removed the token."""
        if cut.name == "top_k":
            return self.rank > cut.value
        return self.likelier >= cut.value if cut.name == "top_p" else self.ratio < cut.value

    def mass(self, cut: Cut) -> NDArray[np.float64]:
        """The chance of that, where nothing is filtered."""
        return self.removed[:, CUTS.index(cut)]


def _free_samples(completions: Iterable[Completion]) -> Iterator[Completion]:
    """Those drawn from nearly the whole distribution, and independently: a seed that recurs would draw alike."""
    seeds = set()
    for each in completions:
        params = each.params
        wide = isinstance(top_k := params.get("top_k"), int) and not 0 < top_k < WIDE_TOP_K
        unfiltered = wide and params.get("top_p") == 1 and params.get("min_p") == 0 and not has_grammar(params)
        if not (unfiltered and params.get("temperature") and each.request.leaves_scores_alone):
            continue
        if is_own(each) and not params.keys() <= _KNOWN_TO_BE_HARMLESS:
            continue
        if (seed := params.get("seed")) is not None:
            if seed + each.index in seeds:
                continue
            seeds.add(seed + each.index)
        yield each


def draw_jobs(sources: Iterable[Source]) -> list[tuple[Completion, Job]]:
    """Long outputs are thinned evenly, until all fit `MOST_DRAWS`."""
    samples = [
        (each, each.token_ids if each.table else each.token_ids[: _LONGEST_UNSCORED - len(each.prompt_ids)])
        for each in _free_samples(each for each in sources if isinstance(each, Completion))
        if each.table or len(each.prompt_ids) < _LONGEST_UNSCORED
    ]
    lengths = np.array([len(tokens) for _, tokens in samples])
    most = int(lengths.max(initial=1))
    while most > 1 and np.minimum(lengths, most).sum() > MOST_DRAWS:
        most = int(0.9 * most)
    return [(each, _job(each, tokens, math.ceil(len(tokens) / most))) for each, tokens in samples]


def _job(sample: Completion, tokens: list[int], every: int) -> Job:
    return Job(
        sample.prompt_ids + tokens[:-1],
        len(sample.prompt_ids) - 1,
        ids=[],
        served=[],
        temperature=max(sample.params["temperature"], LOWEST_TEMPERATURE),
        drawn=[(place, tokens[place]) for place in range(0, len(tokens), every)],
    )


def draws_of(sample: Completion, job: Job, scores: Scores) -> Draws:
    found = np.array(scores.drawn, dtype=np.float64)
    rank, probability, likelier, ratio = found[:, :4].T
    return Draws(sample, np.array(job.drawn)[: len(found), 0], rank, probability, likelier, ratio, found[:, 4:])
