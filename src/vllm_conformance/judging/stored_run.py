"""A run folder, opened."""

import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import read_json
from vllm_conformance.judging.clients.contract import Contract
from vllm_conformance.judging.surface import SurfaceBuilder, request_digest
from vllm_conformance.results.audit.facts import subject
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import EDITION, ClauseResult, Finding, Report
from vllm_conformance.results.surface import Surface
from vllm_conformance.wire.cases import case_from_json, case_text, stored_texts
from vllm_conformance.wire.exchange import count_exchanges, read_exchanges


@dataclass(frozen=True)
class Contracts:
    """`clients.json`: the contracts that the run was judged by."""

    named: list[Contract]
    others: list[Contract]


@dataclass
class StoredRun:
    folder: RunFolder
    report: Report
    target: Target

    @classmethod
    def open(cls, path: Path) -> Self:
        """An upgrade's folder stands for its second run."""
        if path.is_file():
            raise ConformanceError(
                f"{path} is not a run folder, but a file. "
                f"If it holds saved rollouts, run: vllm-conformance audit {shlex.quote(str(path))} --model CHECKPOINT"
            )
        folder = RunFolder((path / "to" if (path / "changes.json").is_file() else path).resolve())
        report = folder.load()
        if not report.server:
            cause = " ".join(report.problems)
            raise ConformanceError(f"The run in {folder.path} never reached a server, so it checked nothing. {cause}")
        model = report.settings.get("model")
        if model and not (isinstance(model, dict) and {"name", "source", "revision"} <= model.keys()):
            raise ConformanceError(f"{folder.path / 'report.json'} is damaged (its model is {model!r}).")
        # A run that was killed has not counted its exchanges.
        if (found := count_exchanges(folder.exchanges)) < report.requests:
            raise ConformanceError(
                f"{folder.exchanges} is truncated, so the run is not whole: "
                f"it holds {found} exchanges, and the report counts {report.requests}."
            )
        return cls(folder, report, read_json(folder.target, Target))

    @classmethod
    def open_live(cls, path: Path, use: str) -> Self:
        """For a `use` that needs a server's exchanges."""
        if (run := cls.open(path)).report.audit:
            raise ConformanceError(
                f"{path} holds an audit of saved rollouts, and {use} needs a run against a server. To check the "
                "rollouts again, give them to `vllm-conformance audit`; `diff` and `audit --baseline` take this folder."
            )
        return run

    @property
    def label(self) -> str:
        if self.report.audit:
            return f"{subject(self.report)} ({self.folder.path.name})"
        return f"vLLM {self.target.version}" if self.target.version else self.target.url

    @property
    def model(self) -> dict[str, Any]:
        """Its entry's name, source and revision; empty without `--model`."""
        model: dict[str, Any] = self.report.settings.get("model") or {}
        return model

    @cached_property
    def surface(self) -> Surface:
        if self.folder.surface.exists():
            return read_json(self.folder.surface, Surface)
        surface_builder = SurfaceBuilder()
        for exchange in read_exchanges(self.folder.exchanges):
            surface_builder.add(self.target.dialect.read(exchange))
        return surface_builder.surface

    def has_sent(self, finding: Finding) -> bool:
        """Whether this run sent the stored case of another run's finding."""
        if finding.case:
            return case_text(case_from_json(finding.case)) in stored_texts(self.folder.cases, finding.clause)
        return {request_digest(each.path, each.request) for each in finding.exchanges} <= set(self.surface.sent)

    def lacked(self, feature: str) -> bool:
        """The first edition never looked whether a sleep offloads, and started no server on which it does."""
        return feature in self.target.absent or (feature == "offload" and self.report.edition < EDITION)

    def is_cleared_by(self, later: ClauseResult) -> bool:
        """Whether a clause that ran clean, short of a pass, had all that it had when it failed in this run."""
        return later.lacked_evidence is not None and self.lacked(later.lacked_evidence)

    @property
    def contracts(self) -> Contracts:
        return read_json(self.folder.contracts, Contracts) if self.folder.contracts.exists() else Contracts([], [])
