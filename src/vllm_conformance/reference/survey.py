"""Picks the tokens of a live run whose whole distribution is worth another pass, to fit a sampler's settings to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from vllm_conformance.checks.closeness import rule_on_bias, rule_on_mean, rule_on_sequence
from vllm_conformance.checks.track import Floats
from vllm_conformance.contract.tolerance import MOST_NOISE, Tolerance
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.wobble import differences

MOST_SURVEYED, MOST_OF_ONE = 1024, 64
MOST_CONTEXT = 8192
"""The tokens that the pass reads, prompts included."""
_NOISE_ON_ONE_PASS = 0.6
"""The mean size of one pass's error, as a share of the root mean square difference between two."""


def worth_surveying(jobs: Sequence[Job], scores: Sequence[Scores]) -> dict[int, Job]:
    """By index, the beginnings of jobs that disagree. Each temperature gets its turn."""
    alike: dict[float, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        if job.noise is not None and job.ids and not job.is_edited:
            alike[job.temperature].append(index)
    suspects = [list(_disagreeing(jobs, scores, members)) for members in alike.values()]
    chosen, rows, context = {}, 0, 0
    for index in (each for each in chain.from_iterable(zip_longest(*suspects)) if each is not None):
        head = jobs[index].up_to(jobs[index].first_row + MOST_OF_ONE)
        if rows + len(head.ids) <= MOST_SURVEYED and context + len(head.tokens) <= MOST_CONTEXT:
            chosen[index] = replace(head, surveyed=range(len(head.ids)), routing=None)
            rows, context = rows + len(head.ids), context + len(head.tokens)
    return chosen


def _disagreeing(jobs: Sequence[Job], scores: Sequence[Scores], members: list[int]) -> Iterator[int]:
    """All if they disagree together, the cheapest first. Settings act on every token, so no single one counts."""
    gaps = {index: _of_head(jobs[index], jobs[index].served, scores[index]) for index in members}
    rounding = np.concatenate(
        [_of_head(jobs[index], scores[index].rounded or scores[index].values, scores[index]) for index in members]
    )
    noise = min(jobs[members[0]].noise or 0.0, MOST_NOISE)
    healthy = np.hypot(rounding[np.isfinite(rounding)], _NOISE_ON_ONE_PASS * noise)
    limits = Tolerance.for_reference(noise, "float32", True, {}).fitted(healthy)
    sizes = np.abs(np.concatenate(list(gaps.values())))
    pooled = rule_on_bias([each.tolist() for each in gaps.values()], limits), rule_on_mean(sizes, limits)
    together = not all(each.holds for each in pooled if each)
    for index in sorted(members, key=lambda each: len(jobs[each].tokens) / len(jobs[each].ids)):
        if together or ((ruling := rule_on_sequence(gaps[index], limits)) and not ruling.holds):
            yield index


def _of_head(job: Job, values: Sequence[list[float]], scores: Scores) -> Floats:
    found = differences(job, values, scores.values).firsts[:MOST_OF_ONE]
    return np.asarray(found * (min(job.temperature, 1.0) if job.sampler else 1.0))
