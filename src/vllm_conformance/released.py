"""The names of release 0.1.0 whose successors take other arguments. Only `old_names` leads here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_conformance.contract.clause import Clause
from vllm_conformance.contract.expect import Ledger
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.known_faults import faults
from vllm_conformance.options import PROFILES, RunOptions
from vllm_conformance.runner import briefing as new_briefing
from vllm_conformance.runner import run as new_run
from vllm_conformance.runner import scenario as new_scenario
from vllm_conformance.runner.budget import Budget
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.wire.events import split_events
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.text import as_bytes, as_text


@dataclass(frozen=True)
class Briefing:
    folder: str
    api_key: str | None = None
    seed: int = 0
    token_factor: int = 1
    deadline: float | None = None
    timeout: float | None = None
    recalled_only: list[str] = field(default_factory=list)
    replaying: bool = False
    shares: dict[str, tuple[float, float]] = field(default_factory=dict)


class Judge(LiveJudge):
    def __init__(self, briefing: Briefing, process_name: str, target: Target | None = None) -> None:
        folder, budget = Path(briefing.folder), Budget(briefing.deadline, briefing.shares)
        options = RunOptions(
            seed=briefing.seed, timeout=briefing.timeout, replay=folder if briefing.replaying else None
        )
        renewed = new_briefing.Briefing(options, folder, briefing.api_key, budget, briefing.recalled_only)
        super().__init__(renewed, process_name, target)
        self._token_factor = briefing.token_factor

    def _tokens(self, clause: Clause) -> int:
        return clause.tokens * self._token_factor


class Run(new_run.Run):
    def read_inputs(self) -> None:
        super().read_inputs()
        self.inputs.require_known(self.options)

    def start(self, clauses: Sequence[Clause]) -> Briefing:  # type: ignore[override]
        begun, options = super().start(clauses), self.options
        return Briefing(
            str(begun.folder),
            begun.api_key,
            options.seed,
            PROFILES[options.profile],
            begun.budget.ends,
            options.timeout,
            begun.recalled_only,
            options.replay is not None,
        )

    def with_shares(self, briefing: Briefing, planned: Sequence[Clause], workers: int) -> Briefing:
        if not (self.options.nightly and self.tally.target):
            return briefing
        return replace(briefing, shares=Budget(briefing.deadline).shared(self.tally.target, planned, workers).shares)


class Scenario(new_scenario.Scenario):
    deadline = property(lambda self: self.budget.ends)
    until = property(lambda self: self.budget.share_ends)

    def __init__(
        self,
        body: Callable[[Any], object],
        server: Server,
        ledger: Ledger,
        tokens: int,
        must_check: bool,
        deadline: float | None,
        before_case: Callable[[Any], None] = lambda case: None,
        until: float | None = None,
    ) -> None:
        super().__init__(body, server, ledger, tokens, must_check, Budget(deadline, share_ends=until), before_case)


@dataclass(frozen=True)
class Events:
    data: list[bytes]
    leftover: bytes


def decode_events(body: bytes) -> Events:
    events = split_events(as_text(body))
    return Events(list(map(as_bytes, events.data)), as_bytes(events.leftover))


def catalogue() -> list[dict[str, Any]]:
    return list(faults().values())
