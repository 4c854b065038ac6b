"""What `report.json` holds, and the verdict that follows from it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import msgspec

from vllm_conformance.results.causes import Cause
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.changes import Verdict as Verdict
from vllm_conformance.results.harm import Harm

FORMAT = 1
EDITION = 2
"""Of the rules. Since 2 a run selects what its clients rely on, and judges their mode and their outputs."""

Outcome = Literal["pass", "fail", "known", "not-applicable", "not-run"]
Breaks = Literal["raises", "silent"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "incomplete": 2}


GUARD_NEEDS = {
    "shape.accepted": (),
    "shape.schema": (),
    "shape.vocabulary": ("model_facts",),
    **dict.fromkeys(("routing.decodes", "routing.shape", "routing.experts"), ("generate", "routed_experts")),
}
GUARDS = tuple(GUARD_NEEDS)
"""Other clauses skip what these reject, so they always run. Unless selected, they are reported only when they fail."""

RELOAD = "lifecycle.reload-weights"
BASE_RELOAD = "adapters.base-reload"
"""With `--url` it runs only if the user names it."""

REFUSED_UPDATE = "weights.refused"
"""So does this, which kills vLLM's engine."""

LOST_SERVER = "server under valid requests"
"""The subject of the finding that lists the requests in flight. It proves no fault, so it fails nothing."""

KILLED_SERVER = "server after this request"
"""The subject of a finding that names the request that killed the server."""

NOT_SURVIVED = "The server did not survive"
"""How the problem begins, if that ended the run."""


AS_IN_THE_BASELINE = "as in the baseline"


def client_id(name: str) -> str:
    return f"client.{name}"


def is_client(clause_id: str) -> bool:
    return clause_id.startswith(client_id(""))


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
    workaround: str | None = None
    fixed_in: str | None = None
    """The first release that is free of it, if there is one."""
    harm: Harm | None = None
    outlook: str | None = None
    """A whole sentence on which releases are free of it. It is also right where there is no `fixed_in`."""


@dataclass
class Finding:
    """One fault."""

    clause: str
    """The id of the clause that it breaks."""
    rule: str
    subject: str
    """What is wrong, in the words that waivers and baselines match on."""
    expected: str
    """What the clause expected of the subject."""
    observed: str
    """What came instead."""
    where: str
    exchanges: list[Evidence]
    """The smallest requests that show it, each with a `curl` line."""
    seen_in: list[str]
    """The id of every exchange that shows it, out of the `judged` that the clause looked at."""
    judged: int
    known_fault: KnownFault | None = None
    """The known vLLM fault that it matches, if any."""
    case: list[dict[str, Any]] | None = None
    likely_cause: str | None = None
    """Why it happens, in words, if an explanation fits."""
    also_breaks: list[str] = field(default_factory=list)
    cause: Cause | None = None
    """`likely_cause` as one word, for programs."""
    rollouts: list[str | int] = field(default_factory=list)
    """In an audit: the ids, or else the line numbers, of the rollouts at fault."""
    excused: str | None = None
    """In an audit: why it does not count, though another finding of its clause may."""
    harm: Harm | None = None
    """`silent` for silently wrong data, `loud` for an error, or `cosmetic`."""
    effect: str | None = None
    """What a user would meet, in a few words. Older runs lack it and `harm`."""

    @property
    def outcome(self) -> Outcome:
        if self.subject == LOST_SERVER:
            return "not-run"
        return "known" if self.known_fault else "fail"

    @property
    def key(self) -> str:
        """What names this fault from one run to the next."""
        return self.known_fault.id if self.known_fault else self.subject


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
    faults: dict[str, list[str]] = field(default_factory=dict)
    """What it found, each by `Finding.key`, with the paths that showed it."""
    excused: str | None = None
    """Why its faults do not count: a waiver, or the baseline."""
    incidental: bool = False
    """`--only` or pytest left it out. It is here for a client's sake, or as a guard that found something."""
    tolerance_used: dict[str, float] = field(default_factory=dict)
    """For each of the tolerance's limits, the largest share of it that a comparison took."""
    lacked_evidence: str | None = None
    """It ran and found nothing, but a pass takes this feature, which the server lacks."""
    harm: Harm | None = None
    effect: str | None = None
    """What a user would meet if it broke. Older runs lack both, and a clause of your own may."""
    first_seen: dict[str, str] = field(default_factory=dict)
    """For each of its `faults` that a baseline had too: when the first run that showed it started. In an audit the
    key is followed by its cause, in brackets."""
    waived: dict[str, str] = field(default_factory=dict)
    """For each of its `faults` that a waiver accepts: the waiver's reason."""
    irrelevant: bool | None = None
    """If it is not applicable: it does not concern this server, or else could not be checked. Older runs lack it."""

    @property
    def checked(self) -> bool:
        return self.outcome in ("pass", "fail", "known")


@dataclass(frozen=True)
class Breach:
    """An assumption of a client that the server breaks."""

    assumption: str
    observed: str
    breaks: Breaks
    effect: str
    clause: str | None = None
    """The clause that shows it, unless the client's own call does."""
    because: str | None = None
    """What the server does, in words that can follow "because". Older runs lack it."""
    field: str | None = None
    """The field of the reply that it reads, as far as the reply has it and one step further."""
    remedy: str | None = None
    like: str | None = None
    """Where its own call shows it: the clause that checks the same on the suite's requests."""

    @property
    def harm(self) -> Harm:
        return "loud" if self.breaks == "raises" else "silent"

    @property
    def fate(self) -> str:
        return "crash" if self.breaks == "raises" else "silently get wrong data"

    @property
    def why(self) -> str:
        if self.because:
            return self.because
        broken = f"the server breaks {self.clause}" if self.clause else f'the server does not meet "{self.assumption}"'
        return f"{broken} ({self.observed})"

    def __str__(self) -> str:
        sentences = [f"It would {self.fate} ({self.effect}), because {self.why.removesuffix('.')}."]
        sentences += [f"It reads {self.field}."] * bool(self.field) + [f"See {self.clause}."] * bool(self.clause)
        return " ".join(filter(None, [*sentences, self.remedy]))


@dataclass
class ClientResult:
    name: str
    version: str
    named: bool
    """Only a client that was asked for bears on the verdict."""
    status: Literal["works", "broken", "unchecked"] = "works"
    held: list[str] = field(default_factory=list)
    breaches: list[Breach] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caution: str | None = None
    """It expects another logprobs mode, though no call of its contract would show the difference."""


@dataclass(frozen=True)
class Waiver:
    reason: str
    expires: str
    """The last day on which it holds, as YYYY-MM-DD."""
    fault: str | None = None
    clause: str | None = None
    subject: str | None = None
    status: Literal["applied", "expired", "unneeded", "unchecked"] = "unchecked"

    @property
    def accepts(self) -> str:
        return " / ".join(filter(None, [self.fault, self.clause, self.subject]))


@dataclass
class Report:
    """What `report.json` holds. Its `verdict` is `pass`, `fail` or `incomplete`."""

    settings: dict[str, Any]
    """What was asked for, such as the profile, the seed and the model."""
    strict: bool = False
    server: dict[str, Any] = field(default_factory=dict)
    """What the run found, such as the server's version and logprobs mode."""
    requests: int = 0
    seconds: float = 0.0
    clauses: list[ClauseResult] = field(default_factory=list)
    """Each clause's `id` and `outcome`, with a `reason` if it did not pass."""
    findings: list[Finding] = field(default_factory=list)
    """One entry for each fault."""
    problems: list[str] = field(default_factory=list)
    """What kept the run from being whole."""
    coverage: dict[str, Any] = field(default_factory=dict)
    """Counts of what was sent and answered. `own_traffic` says what became of the lines of `--prompts`."""
    drift: list[str] = field(default_factory=list)
    """Fields in replies that no schema lists."""
    reference: dict[str, Any] = field(default_factory=dict)
    """The comparison with transformers: the logprob gap, and what was left out."""
    notes: list[str] = field(default_factory=list)
    """What a user should know, though it does not bear on the verdict."""
    clients: list[ClientResult] = field(default_factory=list)
    """Each client's `status`, which is `works`, `broken` or `unchecked`, and the assumptions that broke."""
    waivers: list[Waiver] = field(default_factory=list)
    """Each waiver, and whether it was used."""
    changes: Changes | None = None
    """What changed since the baseline, if there is one."""
    interrupted: bool = False
    """It is still going, or was stopped by something other than the server."""
    edition: int = 1
    """A stored run keeps the rules that its clients were judged by."""
    depth: dict[str, int] = field(default_factory=dict)
    """The largest sizes that were answered. It is empty in older runs."""
    audit: dict[str, Any] = field(default_factory=dict)
    """What an audit read and measured. It is empty in a run against a server."""
    not_rechecked: dict[str, dict[str, str]] = field(default_factory=dict)
    """The `first_seen`, by clause, of the baseline's faults that this run neither lists nor rules out, for the next."""

    @property
    def outcomes(self) -> Counter[Outcome]:
        return Counter(clause.outcome for clause in self.clauses)

    def fails(self, outcome: Outcome) -> bool:
        return outcome == "fail" or (outcome == "known" and self.strict)

    def is_red(self, clause: ClauseResult) -> bool:
        return self.fails(clause.outcome) and not clause.excused

    def findings_of(self, clause_id: str) -> list[Finding]:
        return [finding for finding in self.findings if clause_id in (finding.clause, *finding.also_breaks)]

    def leaves_a_gap(self, clause: ClauseResult) -> bool:
        return clause.outcome == "not-run" or (clause.outcome == "not-applicable" and clause.required)

    @property
    def checked_nothing(self) -> bool:
        """Of what was asked for."""
        return not any(clause.checked for clause in self.clauses if not clause.incidental)

    def with_guards(self, absent: Mapping[str, str]) -> dict[str, ClauseResult]:
        """The clauses by id. A guard that is not listed has held, unless it needs a feature that was `absent`."""
        clauses = {clause.id: clause for clause in self.clauses}
        for name, needs in GUARD_NEEDS.items():
            reason = next((absent[need] for need in needs if need in absent), None)
            clauses.setdefault(name, ClauseResult(name, "", "not-applicable" if reason else "pass", reason))
        return clauses

    @property
    def verdict(self) -> Verdict:
        """`pass`, `fail` or `incomplete`."""
        since_baseline = self.changes.verdict if self.changes else "pass"
        if any(map(self.is_red, self.clauses)) or since_baseline == "fail":
            return "fail"
        if self.problems or self.checked_nothing or any(map(self.leaves_a_gap, self.clauses)):
            return "incomplete"
        return since_baseline

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"format": FORMAT, "verdict": self.verdict} | asdict(self)
        findings = zip(self.findings, document["findings"], strict=True)
        document["findings"] = [{"outcome": finding.outcome} | fields for finding, fields in findings]
        return document


def finding_from_json(data: dict[str, Any]) -> Finding:
    return msgspec.convert(data, Finding)


def report_from_json(data: dict[str, Any]) -> Report:
    """Raises `ValueError` for what does not fit. Fields that a later release added are ignored."""
    if missing := {"clauses", "findings"} - data.keys():
        raise ValueError(f"it has no {' and no '.join(sorted(missing))}")
    report = msgspec.convert(data, Report)
    for clause in report.clauses:
        if clause.outcome in ("fail", "known") and not clause.faults:  # Older reports lack the field.
            findings = report.findings_of(clause.id)
            clause.faults = {each.key: [] for each in findings}
            clause.faults = clause.faults or {clause.reason or clause.outcome: []}
    return report
