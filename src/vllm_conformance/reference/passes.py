"""The forward passes that a list of jobs takes: with the model's own routing, replayed, and under rounding noise."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm_conformance.reference.forward import batches, decode, score
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.replay import replaying, router_check
from vllm_conformance.reference.wobble import disagreement, replicas, rounding_noise, spread, worth_measuring
from vllm_conformance.wire.routing import decode_routing


def score_jobs(model: Any, jobs: list[Job]) -> list[Scores]:
    scores = plain_scores(model, jobs)
    _measure_wobble(model, jobs, scores)
    return scores


def plain_scores(model: Any, jobs: list[Job]) -> list[Scores]:
    found = dict(_with_own_routing(model, jobs))
    scores = [found[index] for index in range(len(jobs))]
    routed = [index for index, job in enumerate(jobs) if job.routing]
    for place, values, layers, shortfalls in _replayed(model, [jobs[index] for index in routed]):
        index = routed[place]
        scores[index] = replace(scores[index], replayed=values, router=router_check(layers, shortfalls))
    return scores


def _measure_wobble(model: Any, jobs: list[Job], scores: list[Scores]) -> None:
    own = [disagreement(job, each.values) for job, each in zip(jobs, scores, strict=True)]
    replayed = [
        max(each.router.worst[2], disagreement(job, each.replayed or [])) if each.router else 0.0
        for job, each in zip(jobs, scores, strict=True)
    ]
    torch.manual_seed(0)
    for index in worth_measuring(jobs, own):
        job, again = jobs[index], []
        for batch in batches([len(job.tokens)] * replicas(job)):
            with rounding_noise(model):
                decoded = decode(model, [job.tokens] * len(batch))
            again += [score(model, decoded, place, job).values for place in range(len(batch))]
        scores[index] = replace(scores[index], wobble=spread(scores[index].values, again))
    for index in worth_measuring(jobs, replayed):
        ((_, values, layers, shortfalls),) = _replayed(model, [jobs[index]])
        with rounding_noise(model):
            shaken = list(_replayed(model, [jobs[index]] * replicas(jobs[index])))
        scores[index] = replace(
            scores[index],
            replayed_wobble=spread(values, [each[1] for each in shaken]),
            router=router_check(layers, shortfalls, [each[3] for each in shaken]),
        )


def _replayed(model: Any, jobs: list[Job]) -> Iterator[tuple[int, list[list[float]], list[int], Tensor]]:
    """Each job's index, its scores under the server's routing, and the MoE layers with their routers' shortfalls."""
    for batch in batches([len(job.tokens) for job in jobs]):
        with replaying(model, [decode_routing(jobs[index].routing) for index in batch]) as replay:
            decoded = decode(model, [jobs[index].tokens for index in batch])
        for place, index in enumerate(batch):
            yield index, score(model, decoded, place, jobs[index]).values, replay.layers, replay.shortfalls(place)


def _with_own_routing(model: Any, jobs: list[Job]) -> Iterator[tuple[int, Scores]]:
    """A sequence that begins another shares that one's forward pass."""
    sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
    carrier: list[int] = []
    for index in sorted(range(len(jobs)), key=lambda each: jobs[each].tokens, reverse=True):
        tokens = jobs[index].tokens
        if not (jobs[index].ids or jobs[index].drawn):
            yield index, Scores([], [], [], [])
            continue
        carrier = carrier if carrier[: len(tokens)] == tokens else tokens
        sharing[tuple(carrier)].append(index)
    sequences = list(sharing)
    for batch in batches([len(sequence) for sequence in sequences]):
        decoded = decode(model, [list(sequences[each]) for each in batch])
        for place, each in enumerate(batch):
            yield from ((index, score(model, decoded, place, jobs[index])) for index in sharing[sequences[each]])
