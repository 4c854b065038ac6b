"""`audit.logprobs` and `audit.trainer`: whose logprobs are off, in which rollouts, and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vllm_conformance.auditing.blamed import Blamed, fault_of, faults_of, with_late_starters
from vllm_conformance.auditing.inspection import Audited, Batch, Conclusion, Fault, Inspector
from vllm_conformance.auditing.owners import Owners
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Track
from vllm_conformance.reference.explaining.explainer import Explainer
from vllm_conformance.reference.explaining.guesses import Explanation
from vllm_conformance.reference.figures import unexplained_kl
from vllm_conformance.reference.scored import Scored
from vllm_conformance.reference.spectrum import Settings
from vllm_conformance.wire.completion import MASKED

MOST_EXPLAINED = 10_000
"""The rollouts that the report explains one by one. A finding lists all."""
_CLEARLY_NEARER = 0.6
_MOSTLY = 0.8
_FOREIGN = Explanation("shifted", "logprobs of another rollout", "the logprobs belong to another rollout")


class _Logprobs(Inspector):
    """What the engine's and the trainer's have in common."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._explainer, self._owners = Explainer(self.options.models[0]), Owners()
        self._blamed: list[Blamed] = []
        self._checked, self._limit = 0, 0.0

    def _note(self, members: Sequence[Audited], sequences: Sequence[Scored], batch: Batch) -> None:
        self._checked += len(members)
        for member, scored in zip(members, sequences, strict=True):
            self._owners.add(member.nth, scored)
        healthy = Track.joined([each.of_tokens().track for each in sequences]).healthy_sizes
        self._limit = max(self._limit, batch.tolerance.fitted(healthy).sequence if len(healthy) else 0.0)

    def _with_owners(self) -> tuple[list[Blamed], dict[int, int]]:
        suspects = [each for each in self._blamed if each.left_over is None or each.explanation.cause == "placeholder"]
        suspects.sort(key=lambda each: (each.left_over is not None, -each.gap))
        found = self._owners.find([each.nth for each in suspects], self._limit)
        blamed = [
            replace(each, explanation=_FOREIGN, left_over=found[each.nth][1]) if each.nth in found else each
            for each in self._blamed
        ]
        return blamed, {nth: owner for nth, (owner, _) in found.items()}


class EngineLogprobs(_Logprobs):
    """Each trained token's logprob is the one that transformers gives it under the first `--model`, in the stated
    logprobs mode and at the stated settings. With `--max-kl`, the KL from the reference is at most that."""

    id = "audit.logprobs"
    effect = "the engine's logprobs differ from those that transformers computes for the same tokens"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._beside_trainer: dict[int, bool] = {}
        """For rollouts at fault that have the trainer's logprobs: whether those agree with the engine's."""
        self._kl = Counter[str]()
        self._unpaired: set[int] = set()
        self._healthy_ends = Counter[int]()

    def see(self, batch: Batch) -> None:
        members = [each for each in batch.members if each.is_compared]
        sequences = [each.engine for each in members if each.engine]
        self._note(members, sequences, batch)
        for index, blame in self._explainer.blame(sequences, batch.tolerance).items():
            (member := members[index]).blame = blame
            self._blamed.append(Blamed.of(member.nth, sequences[index], blame))
            if member.trainer and member.trainer.rows:
                self._beside_trainer[member.nth] = sides_with_the_engine(member)
        self._healthy_ends.update(
            int(scored.of_tokens().track.positions[-1])
            for member, scored in zip(members, sequences, strict=True)
            if not member.blame
        )
        self._see_unpaired(batch)
        if self.options.max_kl is not None and (tokens := sum(len(each.rows.filled) for each in sequences)):
            self._kl.update({"sum": tokens * unexplained_kl(sequences), "tokens": tokens})

    def _see_unpaired(self, batch: Batch) -> None:
        members = [each for each in batch.members if each.unpaired and len(each.unpaired.rows.filled)]
        sequences = [each.unpaired for each in members if each.unpaired]
        self._note(members, sequences, batch)
        self._checked -= len(members)
        for index, blame in Explainer().blame(sequences, batch.tolerance).items():
            self._blamed.append(Blamed.of(members[index].nth, sequences[index], blame))
            self._unpaired.add(members[index].nth)

    def conclude(self) -> Conclusion:
        blamed, owners = self._with_owners()
        # `logprobs.one-per-token` reports the unpaired ones, and any other cause would rest on a wrong pairing.
        blamed = [each for each in blamed if each.nth not in self._unpaired or each.explanation.cause == "shifted"]
        blamed = with_late_starters(blamed, self._healthy_ends)
        faults = [self._told_in_full(each, owners) for each in faults_of(blamed)]
        limit, kl = self.options.max_kl, self._kl["sum"] / max(self._kl["tokens"], 1)
        if limit is not None and kl > limit and not faults:
            story = "the gap is no more than rounding and noise explain, but its KL is above --max-kl"
            faults.append(Fault("KL from the reference", None, story, f"at most {limit:g}", f"{kl:.3g}", []))
        fits = [
            {"rollout": self.labels[each.nth], "cause": each.explanation.cause, "explanation": each.explanation.text}
            | {"position": each.explanation.position, "parts": [list(part) for part in each.explanation.fits]}
            | ({"belongs_to": self.labels[owners[each.nth]]} if each.nth in owners else {})
            for each in sorted(blamed, key=lambda each: each.nth)[:MOST_EXPLAINED]
        ]
        checked = self._checked + sum(each.nth in self._unpaired for each in blamed)
        return Conclusion(checked, faults, "no logprob could be compared", figures={"explanations": fits})

    def _told_in_full(self, fault: Fault, owners: dict[int, int]) -> Fault:
        story = fault.likely_cause
        if (first := fault.rollouts[0]) in owners:
            story += f"; those of {self.labels[first]} are those of {self.labels[owners[first]]}"
        if agreeing := [self._beside_trainer[nth] for nth in fault.rollouts if nth in self._beside_trainer]:
            if np.mean(agreeing) >= _MOSTLY:
                story += (
                    ". The trainer's logprobs agree with the engine's, so check --model and the stated settings first"
                )
            elif np.mean(agreeing) <= 1 - _MOSTLY:
                story += ". The trainer's logprobs do not share this, so the engine's are the ones that are off"
        return replace(fault, likely_cause=story)


class TrainerLogprobs(_Logprobs):
    """Where a file has the trainer's logprobs too, they are the ones that transformers gives under the first `--model`,
    after the temperature if the engine's are stated to be."""

    id = "audit.trainer"
    effect = "the trainer's logprobs differ from those that transformers computes for the same tokens"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._engine_is_off = False
        self._unusable: set[int] = set()
        self._engine_is_unknown = False

    def read(self, members: Sequence[Audited]) -> None:
        for member in members:
            values = member.rollout.trainer_logprobs
            if values is not None and not (np.abs(values[member.rollout.trained]) < -MASKED).all():
                self._unusable.add(member.nth)

    def see(self, batch: Batch) -> None:
        usable = (each for each in batch.members if each.nth not in self._unusable)
        members = [each for each in usable if each.trainer and len(each.trainer.rows.filled)]
        sequences = [each.trainer for each in members if each.trainer]
        self._note(members, sequences, batch)
        for index, blame in self._explainer.blame(sequences, batch.tolerance).items():
            member = members[index]
            # A trainer may replay the engine's filters. And where both differ from the reference alike, that is one
            # fault, and not the trainer's.
            asked = Settings.of(member.completion.params)
            replays = self.target.mode.processed and asked != asked.unfiltered and not member.blame
            if (member.blame or replays or len(self.options.models) > 1) and sides_with_the_engine(member):
                continue
            self._blamed.append(Blamed.of(member.nth, sequences[index], blame))
            self._engine_is_off |= member.blame is not None
            self._engine_is_unknown |= not member.is_compared

    def conclude(self) -> Conclusion:
        faults = []
        if blamed := self._with_owners()[0]:
            fault = fault_of("trainer's logprobs", blamed)
            engine = " too" if self._engine_is_off else "" if self._engine_is_unknown else ", and the engine is right"
            who = f"the trainer is off{engine}"
            story = f"{who}: in the trainer, {fault.likely_cause}"
            if fault.cause == "logprobs-mode" and not self.target.mode.processed:
                story += ". If the trainer is meant to apply the temperature, "
                story += "start vLLM with --logprobs-mode processed_logprobs"
            faults.append(replace(fault, cause="trainer", likely_cause=story))
        if self._unusable:
            story = "the trainer is off: some of its logprobs are NaN, infinite or missing on tokens that count"
            faults.append(
                Fault(
                    "range of the trainer's logprobs",
                    "trainer",
                    story,
                    "finite logprobs",
                    "others",
                    sorted(self._unusable),
                )
            )
        return Conclusion(
            self._checked + len(self._unusable), faults, "the rollouts do not have the trainer's logprobs"
        )


def sides_with_the_engine(member: Audited) -> bool:
    """Whether the trainer's logprobs are clearly nearer to the engine's than to the reference's."""
    if not (member.engine and member.trainer and len(member.engine.job.served) == len(member.trainer.job.served)):
        return False
    engine, trainer = (Rows.of(each.job.served).firsts for each in (member.engine, member.trainer))
    reference = Rows.of(member.trainer.scores.values).firsts
    return bool(np.abs(trainer - engine).sum() < _CLEARLY_NEARER * np.abs(trainer - reference).sum())
