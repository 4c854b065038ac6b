"""What `report.json` holds, and the verdict that follows from it."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

FORMAT = 1

Outcome = Literal["pass", "fail", "known", "not-applicable", "not-run"]
Verdict = Literal["pass", "fail", "incomplete"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 2}


@dataclass(frozen=True)
class Evidence:
    """An exchange that shows a finding. The recording has its whole response under the same id."""

    id: str
    path: str
    request: dict[str, Any]
    status: int | None
    curl: str


@dataclass(frozen=True)
class KnownFault:
    id: str
    title: str
    releases: str
    upstream: str | None = None


@dataclass
class Finding:
    clause: str
    rule: str
    subject: str
    expected: str
    observed: str
    where: str
    exchanges: list[Evidence]
    seen_in: list[str]
    """The id of every exchange that shows it, out of the `judged` that the clause looked at."""
    judged: int
    known_fault: KnownFault | None = None
    case: list[dict[str, Any]] | None = None
    likely_cause: str | None = None
    also_breaks: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        return "known" if self.known_fault else "fail"


@dataclass
class ClauseResult:
    id: str
    rule: str
    outcome: Outcome
    reason: str | None = None
    checks: dict[str, int] = field(default_factory=dict)
    """How often the rule's condition was met, by route."""
    see: list[str] = field(default_factory=list)
    """The clauses whose findings explain this outcome."""
    required: bool = False
    seconds: float = 0.0


@dataclass
class Report:
    settings: dict[str, Any]
    strict: bool = False
    server: dict[str, Any] = field(default_factory=dict)
    requests: int = 0
    seconds: float = 0.0
    clauses: list[ClauseResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What kept the run from being whole."""
    coverage: dict[str, Any] = field(default_factory=dict)
    drift: list[str] = field(default_factory=list)
    reference: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What a user should know, though it does not bear on the verdict."""

    @property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(clause.outcome for clause in self.clauses)

    def fails(self, outcome: Outcome) -> bool:
        return outcome == "fail" or (outcome == "known" and self.strict)

    def leaves_a_gap(self, clause: ClauseResult) -> bool:
        return clause.outcome == "not-run" or (clause.outcome == "not-applicable" and clause.required)

    @property
    def checked_nothing(self) -> bool:
        return all(clause.outcome in ("not-applicable", "not-run") for clause in self.clauses)

    @property
    def verdict(self) -> Verdict:
        if any(self.fails(clause.outcome) for clause in self.clauses):
            return "fail"
        if self.problems or self.checked_nothing or any(map(self.leaves_a_gap, self.clauses)):
            return "incomplete"
        return "pass"

    def to_json(self) -> dict[str, Any]:
        document = {"format": FORMAT, "verdict": self.verdict} | asdict(self)
        document["findings"] = [{"outcome": finding.outcome} | asdict(finding) for finding in self.findings]
        return document


def finding_from_json(data: dict[str, Any]) -> Finding:
    fields = {name: value for name, value in data.items() if name != "outcome"}
    fields["exchanges"] = [Evidence(**evidence) for evidence in data["exchanges"]]
    fields["known_fault"] = data["known_fault"] and KnownFault(**data["known_fault"])
    return Finding(**fields)


def report_from_json(data: dict[str, Any]) -> Report:
    fields = {name: value for name, value in data.items() if name not in ("format", "verdict")}
    fields["clauses"] = [ClauseResult(**clause) for clause in data["clauses"]]
    fields["findings"] = [finding_from_json(finding) for finding in data["findings"]]
    return Report(**fields)
