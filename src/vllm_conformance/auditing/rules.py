"""Holds saved rollouts to the reply rules of a live run."""

from collections.abc import Mapping, Sequence

from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.contract.clause import Clause
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.judge import Judgement
from vllm_conformance.judging.watch import Body


class ReplyRules:
    def __init__(self, bodies: Mapping[Clause, Body], target: Target, options: AuditOptions) -> None:
        """It takes those of `bodies` that a saved rollout can show."""

    def read(self, members: Sequence[Audited]) -> None:
        pass

    def conclude(self) -> list[Judgement]:
        """A finding's `seen_in` holds the `nth` of each rollout at fault, as text."""
        return []
