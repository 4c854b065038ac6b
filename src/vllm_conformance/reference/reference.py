"""The reference pass over a run's recording."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from vllm_conformance.checks.track import Track
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.progress import mention
from vllm_conformance.reference import fit
from vllm_conformance.reference.causes import MISROUTED, diagnose_alternatives
from vllm_conformance.reference.compared import Compared, most_used
from vllm_conformance.reference.draws import Draws, draw_jobs, draws_of
from vllm_conformance.reference.figures import figures
from vllm_conformance.reference.jobs import REPLAYABLE
from vllm_conformance.reference.launch import NOT_INSTALLED, is_installed, run_worker
from vllm_conformance.reference.left_out import LeftOut
from vllm_conformance.reference.policies import ask_of_policies, setting_aside, with_policy_scores
from vllm_conformance.reference.questions import ask, with_known_context
from vllm_conformance.reference.sample import sample
from vllm_conformance.reference.scored import Scored, with_scores
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.completion import Completion, Reply


@dataclass(frozen=True)
class Reference:
    """The run's logprobs beside those of transformers. A rule that takes it says `needs=["reference"]`.

    Each sequence has its `source`, for `expect`, and `differences()`: the server's logprob minus the reference's at
    each position, first for the token that came and then for its alternatives.
    """

    scored: list[Scored]
    tolerance: Tolerance
    replay_tolerance: Tolerance
    summary: dict[str, Any]
    draws: list[Draws] = field(default_factory=list)
    """Where the tokens of unfiltered, unpenalised samples lie in the model's distribution."""
    under_policies: list[Scored] = field(default_factory=list)
    """The sequences of the `weights.` and `adapters.` clauses, each scored under the checkpoint and adapter of its
    `span`. They are in no other list."""

    @property
    def outputs(self) -> list[Scored]:
        """The sequences whose source is a `Completion`."""
        return [each for each in self.scored if isinstance(each.source, Completion)]

    @property
    def prompts(self) -> list[Scored]:
        """The sequences whose source is a `Reply` with prompt logprobs."""
        return [each for each in self.scored if isinstance(each.source, Reply)]

    def compare(self, sequences: Sequence[Scored]) -> Compared:
        """The tokens that came in those sequences. `.expect(subject)` holds them to `tolerance`."""
        sequences = [each for each in sequences if each.rows]
        return Compared(sequences, [each.of_tokens() for each in sequences], self.tolerance)

    def expect_policies(self, subject: str, sequences: Sequence[Scored]) -> bool:
        """Checks some of `under_policies`. A finding says which checkpoint or adapter they fit."""
        return fit.expect_policies(subject, sequences, self.tolerance, self.replay_tolerance)

    def gap(self, sequences: Sequence[Scored]) -> float:
        """The mean absolute difference, over the tokens that came."""
        return fit.gap(sequences)

    @cached_property
    def of_outputs(self) -> Compared:
        return self.compare(self.outputs)

    @cached_property
    def of_prompts(self) -> Compared:
        return self.compare(self.prompts)

    @cached_property
    def of_alternatives(self) -> Compared:
        listing = [each for each in self.scored if len(each.rows.flat) > len(each.rows.filled)]
        return Compared(listing, [each.of_alternatives() for each in listing], self.tolerance, diagnose_alternatives)

    @cached_property
    def of_replay(self) -> Compared:
        replayed = [each for each in self.outputs if each.scores.replayed]
        comparisons = [each.of_tokens(replayed=True) for each in replayed]
        # What is off under the reference's own routing too is not the fault of the server's.
        return Compared(replayed, comparisons, self.replay_tolerance, lambda *_: self.of_outputs.cause or MISROUTED)


def absent_features(model: ModelFacts | None, device: str) -> dict[str, str]:
    if model is None:
        return {"reference": "there are no weights to compare with; give --model"}
    absent = {}
    if device == "off":
        absent["reference"] = "--reference is off; vllm-conformance score RUN makes the comparison later"
    elif device == "auto" and not is_installed():
        absent["reference"] = NOT_INSTALLED
    if model.moe and model.model_type not in REPLAYABLE:
        absent["routing_replay"] = f"routing can be replayed in {' and '.join(REPLAYABLE)}, not {model.model_type}"
    return absent


def reference_pass(
    replies: Iterable[Reply], target: Target, entry: ModelEntry, device: str, dtype: str, say: Callable[[str], None]
) -> Reference:
    """`replies` may be a whole recording: it takes what it can, and counts the rest."""
    assert target.model
    started, left_out = time.monotonic(), LeftOut()
    aside: list[Reply] = []
    sources = list(with_known_context(sample(setting_aside(replies, aside, left_out), left_out), target, left_out))
    asked, drawn = list(ask(sources, target, left_out)), draw_jobs(sources)
    of_policies = list(ask_of_policies(aside, target, left_out))
    tokens = sum(len(each.positions) for each in (*asked, *(each.asked for each in of_policies)))
    mention(say, f"Scoring {tokens} tokens with transformers")
    size, precision, noise = target.model.vocab_size, str(target.precision), target.tolerance.noise
    jobs = [*(replace(each.job, noise=noise) for each in asked), *(job for _, job in drawn)]
    own_jobs = len(jobs)
    jobs += [job for each in of_policies for job in each.jobs]
    summary, scores = run_worker(entry, jobs, device=device, dtype=dtype, vocab_size=size, say=say, precision=precision)

    fits = summary.pop("fits")
    fitting = [each.up_to(fits) for each in asked]
    for whole, part in zip(asked, fitting, strict=True):
        if cut_off := len(whole.positions) - len(part.positions):
            left_out.add("memory", whole.source, cut_off)
    scored = list(with_scores(fitting, scores[: len(asked)], noise))
    of_draws = zip(drawn, scores[len(asked) : own_jobs], strict=True)
    draws = [draws_of(*each, found) for each, found in of_draws if len(found.drawn)]
    under_policies = list(with_policy_scores(of_policies, scores[own_jobs:], fits, noise))

    outputs = [each for each in scored if isinstance(each.source, Completion)]
    explained = Track.joined([each.of_tokens().track for each in outputs]).healthy_sizes
    in_replay = Track.joined([each.of_tokens(True).track for each in outputs if each.scores.replayed]).healthy_sizes
    own = Tolerance.for_reference(noise, summary["dtype"], target.model.moe, entry.tolerance).fitted(explained)
    replayed = Tolerance.for_reference(noise, summary["dtype"], False, entry.tolerance).fitted(in_replay)
    reference = Reference(scored, own, replayed, summary, draws, under_policies)

    summary["rounding"]["mean_abs_diff"] = round(float(explained.mean()), 6) if len(explained) else 0.0
    summary["tolerance_used"] = {
        "own_routing": most_used(reference.of_outputs, reference.of_prompts, reference.of_alternatives),
        "replayed": most_used(reference.of_replay),
    }
    summary |= _extent(scored, left_out) | figures(scored)
    summary |= {"policies": fit.policy_figures(under_policies)} if under_policies else {}
    summary |= {"tolerance": asdict(own), "seconds": round(time.monotonic() - started, 1)}
    return reference


def _extent(scored: Sequence[Scored], left_out: LeftOut) -> dict[str, Any]:
    compared = []
    for each in scored:
        if tokens := len(each.rows.filled):
            compared.append((tokens, len(each.job.tokens) + 1))
        if alone := len(each.rows) - tokens:
            left_out.add("lone_survivor", each.source, alone)
    return {
        "tokens": sum(tokens for tokens, _ in compared),
        "sequences": len(compared),
        "longest_sequence": max((length for _, length in compared), default=0),
        "left_out": left_out.counts,
    }
