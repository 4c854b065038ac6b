"""Where freely sampled tokens lie in the model's distribution, which shows a filter that nobody asked for."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.checks.filters import LOWEST_TEMPERATURE
from vllm_conformance.reference.jobs import LADDERS, Job, Scores
from vllm_conformance.wire.completion import Completion

MOST_DRAWS = 30_000
"""Each takes a sort of the vocabulary. This many show a cut that removes a thousandth of the mass."""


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


def free_samples(completions: Iterable[Completion]) -> Iterator[Completion]:
    """Those drawn from the whole distribution, and independently: a seed that recurs would draw alike."""
    seeds = set()
    for each in completions:
        params = each.params
        unfiltered = params.get("top_k") in (0, -1) and params.get("top_p") == 1 and params.get("min_p") == 0
        if not (unfiltered and params.get("temperature") and each.request.leaves_scores_alone):
            continue
        if (seed := params.get("seed")) is not None:
            if seed + each.index in seeds:
                continue
            seeds.add(seed + each.index)
        yield each


def draw_jobs(samples: Sequence[Completion]) -> list[Job]:
    """Long outputs are thinned evenly, until all fit `MOST_DRAWS`."""
    lengths = np.array([len(each.token_ids) for each in samples])
    most = int(lengths.max(initial=1))
    while most > 1 and np.minimum(lengths, most).sum() > MOST_DRAWS:
        most = int(0.9 * most)
    return [
        Job(
            each.prompt_ids + each.token_ids[:-1],
            len(each.prompt_ids) - 1,
            ids=[],
            served=[],
            temperature=max(each.params["temperature"], LOWEST_TEMPERATURE),
            drawn=list(enumerate(each.token_ids))[:: math.ceil(len(each.token_ids) / most)],
        )
        for each in samples
    ]


def draws_of(sample: Completion, job: Job, scores: Scores) -> Draws:
    found = np.array(scores.drawn, dtype=np.float64)
    rank, probability, likelier, ratio = found[:, :4].T
    return Draws(sample, np.array(job.drawn)[:, 0], rank, probability, likelier, ratio, found[:, 4:])
