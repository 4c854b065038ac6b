"""What the clauses of an audit are given, and what they give back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.explaining.explainer import Blame
from vllm_conformance.reference.scored import Scored
from vllm_conformance.results.causes import Cause
from vllm_conformance.results.harm import Harm
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.wire.completion import Completion


@dataclass
class Audited:
    """One rollout, with what is known about it so far."""

    nth: int
    """Its place among all the rollouts that were read, from 0."""
    rollout: Rollout
    completion: Completion
    """The whole output, with the sampling parameters that were stated and neutral ones for the rest."""
    engine: Scored | None = None
    """The engine's logprobs beside the reference's, on the tokens that count."""
    trainer: Scored | None = None
    unpaired: Scored | None = None
    """In place of `engine` if there are more or fewer logprobs than tokens: the first of both, to look for a shift."""
    blame: Blame | None = None
    """Why the engine's logprobs are off, if they are. `audit.logprobs` sets it for the clauses after it."""

    @property
    def is_compared(self) -> bool:
        return self.engine is not None and len(self.engine.rows.filled) > 0

    @property
    def is_off_in_the_model(self) -> bool:
        """Whether the blame may lie with the forward pass, and not with what was done to its logits afterwards."""
        return self.blame is not None and self.blame.explanation.cause in ("other-weights", "late-positions", None)


@dataclass(frozen=True)
class Batch:
    members: Sequence[Audited]
    tolerance: Tolerance
    replay_tolerance: Tolerance


@dataclass(frozen=True)
class Fault:
    subject: str
    """It names the finding in waivers and comparisons, so it holds no figures. Faults that share it are told once."""
    cause: Cause | None
    likely_cause: str
    """A sentence with the evidence, with neither capital nor full stop."""
    expected: str
    observed: str
    rollouts: Sequence[int]
    """The `nth` of each that is at fault, the clearest first."""


@dataclass(frozen=True)
class Conclusion:
    checked: int
    """How many rollouts met the rule's condition."""
    faults: Sequence[Fault] = ()
    not_applicable: str = "no rollout shows the case that the rule is about"
    """The reason, if none did."""
    notes: Sequence[str] = ()
    figures: dict[str, Any] = field(default_factory=dict)
    """They go into the report's `audit`."""


class Inspector:
    """A clause of an audit. Its docstring is the rule. It keeps little of each rollout: there may be millions."""

    id: ClassVar[str]
    effect: ClassVar[str]
    harm: ClassVar[Harm] = "silent"
    """A rollout that was saved has raised no error."""

    def __init__(self, target: Target, options: AuditOptions, labels: Sequence[str | int]) -> None:
        """`labels` has each rollout's id or line number, by `nth`, as soon as it has been read."""
        self.target, self.options, self.labels = target, options, labels

    def read(self, members: Sequence[Audited]) -> None:
        """It gets every rollout, in the order of the files, before any is scored."""

    def see(self, batch: Batch) -> None:
        """It gets the rollouts that were scored. Under a budget they are a sample, in another order."""

    def conclude(self) -> Conclusion:
        raise NotImplementedError

    @classmethod
    def rule(cls) -> str:
        return " ".join((cls.__doc__ or "").split())

    @classmethod
    def clause(cls) -> Clause:
        return Clause(cls.id, cls.rule(), Phase.RECORDING, None, 0, (), harm=cls.harm, effect=cls.effect)
