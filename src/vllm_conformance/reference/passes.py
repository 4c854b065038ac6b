"""The forward passes that a list of jobs takes: with the model's own routing, replayed, and under rounding noise."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_conformance.checks.rows import Rows
from vllm_conformance.reference.chunks import Decoder
from vllm_conformance.reference.forward import batches
from vllm_conformance.reference.jobs import PROGRESS, Job, Scores
from vllm_conformance.reference.reading import Reader
from vllm_conformance.reference.realigning import realigned
from vllm_conformance.reference.replay import replaying, router_check, watching_routers
from vllm_conformance.reference.rounding import in_precision
from vllm_conformance.reference.survey import worth_surveying
from vllm_conformance.reference.wobble import Suspect, measure, replicas, rounding_noise
from vllm_conformance.wire.routing import decode_routing


def score_jobs(model: Any, jobs: list[Job], precision: str = "float32") -> list[Scores]:
    """`precision` is the server's."""
    with torch.no_grad():
        decoder = Decoder(model, max((len(job.tokens) for job in jobs), default=0))
        due = iter(_score(decoder, [job for job in jobs if not job.is_rival], precision))
        rivals = iter(plain_scores(decoder, [job for job in jobs if job.is_rival], values_only=True))
        return [next(rivals if job.is_rival else due) for job in jobs]


def _score(decoder: Decoder, jobs: list[Job], precision: str) -> list[Scores]:
    scores = again = plain_scores(decoder, jobs)
    if (precision, decoder.model.dtype) != ("float32", torch.float32):
        with in_precision(decoder.model, precision):
            again = plain_scores(decoder, [job if job.ids else replace(job, routing=None) for job in jobs], True)
    scores = [
        replace(first, rounded=second.values, replayed_rounded=second.replayed)
        for first, second in zip(scores, again, strict=True)
    ]
    _add_wobble(decoder, jobs, scores)
    _add_realignments(decoder, jobs, scores)
    _add_spectra(decoder, jobs, scores)
    return scores


def plain_scores(decoder: Decoder, jobs: list[Job], values_only: bool = False) -> list[Scores]:
    found = dict(_with_own_routing(decoder, jobs, values_only))
    scores = [found.get(index) or Scores([], [], [], []) for index in range(len(jobs))]
    routed = [index for index, job in enumerate(jobs) if job.routing]
    for place, values, layers, shortfalls in _replayed(decoder, [jobs[index] for index in routed]):
        index = routed[place]
        scores[index] = replace(scores[index], replayed=values, router=router_check(layers, shortfalls))
    return scores


def _with_own_routing(decoder: Decoder, jobs: list[Job], values_only: bool) -> Iterator[tuple[int, Scores]]:
    """A sequence that begins another shares that one's pass. A long one shares the cache of the one before it."""
    sharing: dict[int, list[int]] = defaultdict(list)
    wanted = [index for index, job in enumerate(jobs) if job.ids or (job.drawn and not values_only)]
    carrier = None
    for index in sorted(wanted, key=lambda each: jobs[each].tokens, reverse=True):
        tokens, carried = jobs[index].tokens, [] if carrier is None else jobs[carrier].tokens
        if carrier is None or tokens != (carried if decoder.is_stretched(len(carried)) else carried[: len(tokens)]):
            carrier = index
        sharing[carrier].append(index)
    carriers = list(sharing)
    for batch in _batches(decoder, [jobs[index] for index in carriers]):
        members = {index: place for place, each in enumerate(batch) for index in sharing[carriers[each]]}
        reader = Reader(decoder.model, [jobs[index] for index in members], list(members.values()), values_only)
        needed_from = min(jobs[index].first_row for index in members)
        for start, decoded in decoder.chunks([jobs[carriers[each]].tokens for each in batch], needed_from):
            reader.read(decoded, start)
        PROGRESS.info(sum(len(jobs[index].tokens) for index in members))
        yield from zip(members, reader.scores(), strict=True)
    decoder.forget()


def _replayed(decoder: Decoder, jobs: list[Job]) -> Iterator[tuple[int, Rows, list[int], Tensor]]:
    """Each job's index, its scores under the server's routing, and the MoE layers with their routers' shortfalls."""
    for batch in _batches(decoder, jobs):
        members = [jobs[index] for index in batch]
        with replaying(decoder.model, [decode_routing(job.routing)[: len(job.tokens)] for job in members]) as replay:
            found = _unshared(decoder, members)
        for place, index in enumerate(batch):
            yield index, found[place], replay.layers, replay.shortfalls(place)


def _unshared(decoder: Decoder, batch: Sequence[Job]) -> list[Rows]:
    reader = Reader(decoder.model, batch, range(len(batch)), values_only=True)
    for start, decoded in decoder.chunks([job.tokens for job in batch]):
        reader.read(decoded, start)
    decoder.forget()
    return [Rows.of(each.values) for each in reader.scores()]


def _batches(decoder: Decoder, jobs: Sequence[Job]) -> Iterator[list[int]]:
    """Those that go alone keep their order."""
    short = [index for index, job in enumerate(jobs) if not decoder.goes_alone(len(job.tokens))]
    yield from ([short[each] for each in batch] for batch in batches([len(jobs[index].tokens) for index in short]))
    yield from ([index] for index, job in enumerate(jobs) if decoder.goes_alone(len(job.tokens)))


def _add_spectra(decoder: Decoder, jobs: list[Job], scores: list[Scores]) -> None:
    chosen = worth_surveying(jobs, scores)
    for (index, job), found in zip(chosen.items(), plain_scores(decoder, list(chosen.values())), strict=True):
        scores[index] = replace(scores[index], spectrum=found.spectrum, surveyed=job.surveyed)


def _add_wobble(decoder: Decoder, jobs: list[Job], scores: list[Scores]) -> None:
    def shake(suspect: Suspect) -> None:
        copies = [suspect.job] * replicas(suspect.job)
        with rounding_noise(decoder.model):
            suspect.add(
                [each for batch in _batches(decoder, copies) for each in _unshared(decoder, copies[: len(batch)])]
            )

    def shake_replayed(suspect: Suspect) -> None:
        ((_, _, layers, shortfalls),) = _replayed(decoder, [suspect.job])
        with rounding_noise(decoder.model):
            shaken = list(_replayed(decoder, [suspect.job] * replicas(suspect.job)))
        suspect.add([each[1] for each in shaken])
        suspect.router = router_check(layers, shortfalls, [each[3] for each in shaken])

    torch.manual_seed(0)
    moe = any("expert" in name for name, _ in decoder.model.named_modules())
    pairs = list(zip(jobs, scores, strict=True))
    own = [Suspect(job, each.values, each.rounded or [], moe=moe) for job, each in pairs]
    for index in measure(own, shake):
        scores[index] = replace(scores[index], wobble=own[index].wobble.tolist())
    replayed = [Suspect(job, each.replayed or [], each.replayed_rounded or [], each.router) for job, each in pairs]
    for index in measure(replayed, shake_replayed):
        suspect = replayed[index]
        scores[index] = replace(scores[index], replayed_wobble=suspect.wobble.tolist(), router=suspect.router)


def _add_realignments(decoder: Decoder, jobs: list[Job], scores: list[Scores]) -> None:
    """It takes further passes only over those whose routing is at fault."""
    slots = next((decode_routing(job.routing).shape[2] for job in jobs if job.routing and job.realigns), 0)
    checks = {index: each.router for index, each in enumerate(scores) if jobs[index].realigns}
    suspects = [index for index, check in checks.items() if check and check.fault(slots)]
    for places in _batches(decoder, [jobs[index] for index in suspects]):
        batch = [suspects[place] for place in places]
        with watching_routers(decoder.model) as picks:
            deque(decoder.chunks([jobs[index].tokens for index in batch]), maxlen=0)
        decoder.forget()
        layers = sorted(picks)
        own = torch.stack([torch.cat(picks[layer]) for layer in layers], 1).long().numpy()
        routings, found = [], []
        for job, its in zip((jobs[index] for index in batch), np.split(own, len(batch)), strict=True):
            routings.append(routing := decode_routing(job.routing)[: len(job.tokens)])
            realignment, routing[:, layers] = realigned(routing[:, layers], its[: len(routing)], job.first_row + 1)
            found.append(realignment)
        if any(each.how for each in found):
            with replaying(decoder.model, routings):
                values = _unshared(decoder, [jobs[index] for index in batch])
            found = [replace(each, values=its) if each.how else each for each, its in zip(found, values, strict=True)]
        for index, realignment in zip(batch, found, strict=True):
            scores[index] = replace(scores[index], realignment=realignment)
