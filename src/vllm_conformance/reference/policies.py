"""Jobs for the tokens of another checkpoint or an adapter: under the policy that was due, and under its rivals."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from vllm_conformance.contract.target import Target
from vllm_conformance.reference.jobs import Job, Scores
from vllm_conformance.reference.left_out import LeftOut, Source
from vllm_conformance.reference.questions import Asked, ask, with_known_context
from vllm_conformance.reference.sample import MOST_SCORED_REPLIES, sources_of
from vllm_conformance.reference.scored import Scored, with_scores
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.policy import Policy, Span


@dataclass(frozen=True)
class AskedOfPolicy:
    asked: Asked
    span: Span
    moment: int
    rivals: Mapping[Policy, Job]

    @property
    def jobs(self) -> list[Job]:
        return [self.asked.job, *self.rivals.values()]


def setting_aside(replies: Iterable[Reply], aside: list[Reply], left_out: LeftOut) -> Iterator[Reply]:
    """Passes on the replies that name no policy."""
    for reply in replies:
        if not reply.exchange.policies:
            yield reply
        elif len(aside) < MOST_SCORED_REPLIES:
            aside.append(reply)
        else:
            for source in sources_of(reply):
                left_out.add("sample", source)


def ask_of_policies(replies: Sequence[Reply], target: Target, left_out: LeftOut) -> Iterator[AskedOfPolicy]:
    """A span's rivals are the original weights, and whatever else its family of clauses put on the server."""
    alike: dict[tuple[str, tuple[Span, ...]], list[Source]] = defaultdict(list)
    in_family: dict[str, set[Policy]] = defaultdict(lambda: {Policy()})
    moments, moment, before = {}, 0, None
    for reply in sorted(replies, key=lambda each: each.exchange.ended):
        sender, spans = reply.exchange.sender, reply.exchange.policies
        moment += before != (before := (sender, spans[-1].policy.weights))
        moments[reply.exchange.id] = moment
        alike[sender, tuple(spans)] += sources_of(reply)
        in_family[sender.partition(".")[0]].update(span.policy for span in spans)
    for (sender, _), sources in alike.items():
        for whole in ask(with_known_context(sources, target, left_out), target, left_out):
            for span, part in _by_span(whole, left_out):
                others = sorted(in_family[sender.partition(".")[0]] - {span.policy})
                rival = replace(part.job, routing=None, is_rival=True)
                yield AskedOfPolicy(
                    replace(part, job=_under(span.policy, part.job, target)),
                    span,
                    moments[whole.source.exchange.id],
                    {policy: _under(policy, rival, target) for policy in others if rival.ids},
                )


def _under(policy: Policy, job: Job, target: Target) -> Job:
    weights = target.checkpoints[policy.weights] if policy.weights else None
    return replace(job, weights=weights, adapter=target.adapters[policy.adapter] if policy.adapter else None)


def _by_span(whole: Asked, left_out: LeftOut) -> Iterator[tuple[Span, Asked]]:
    spans, job = whole.source.exchange.policies, whole.job
    if len(spans) == 1 or not isinstance(whole.source, Completion):
        yield spans[0], whole
        return
    ends = [*(span.start for span in spans[1:]), len(job.ids)]
    for span, end in zip(spans, (min(each, len(job.ids)) for each in ends), strict=True):
        if span.start >= end:
            continue
        if span.start and job.is_penalised:  # The penalties would take the head for a part of the prompt.
            left_out.add("settings", whole.source, end - span.start)
            continue
        head, sampler = job.up_to(job.first_row + end), job.sampler
        part = replace(
            head,
            first_row=job.first_row + span.start,
            ids=head.ids[span.start :],
            served=head.served[span.start :],
            sampler=sampler and sampler | {"min_tokens": max((sampler.get("min_tokens") or 0) - span.start, 0)},
            routing=None,  # A recomputed prefix may have been routed by either policy.
        )
        yield span, Asked(whole.source, whole.source.positions[span.start : end], part)


def with_policy_scores(
    questions: Sequence[AskedOfPolicy], scores: Iterable[Scores], fits: int, noise: float
) -> Iterator[Scored]:
    """`scores` are those of each one's `jobs`, in order."""
    found = iter(scores)
    answers = [[next(found) for _ in each.jobs] for each in questions]
    by_policy: dict[Policy, list[int]] = defaultdict(list)
    for index, each in enumerate(questions):
        by_policy[each.span.policy].append(index)
    for indexes in by_policy.values():
        fitting = [questions[index].asked.up_to(fits) for index in indexes]
        for index, own in zip(
            indexes, with_scores(fitting, (answers[each][0] for each in indexes), noise), strict=True
        ):
            question = questions[index]
            others = zip(question.rivals, answers[index][1:], strict=True)
            rivals = {policy: replace(own, scores=theirs) for policy, theirs in others if not theirs.problem}
            yield replace(own, span=question.span, moment=question.moment, rivals=rivals)
