"""What differs between two runs."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["pass", "fail", "incomplete"]


@dataclass(frozen=True)
class Change:
    what: str
    """A client, clause, field or flag."""
    how: str
    matters: bool = False
    """Of a field, flag or setting: a named client or a new fault depends on it."""
    fault: str | None = None
    """Of a fault or a broken client: its key in the clause's `faults`."""


@dataclass(frozen=True)
class Drift:
    """How far the logprobs of the same tokens moved, in nats."""

    tokens: int
    mean: float
    largest: float
    noise: float
    """The larger of the two runs' own."""

    def __str__(self) -> str:
        side = "within" if self.mean <= self.noise else "above"
        return (
            f"{self.mean:.3g} on average and {self.largest:.3g} at most over {self.tokens} tokens, "
            f"{side} the noise floor of {self.noise:.3g}"
        )


@dataclass(frozen=True)
class Section:
    title: str
    changes: list[Change]
    fails: bool = False


@dataclass
class Changes:
    before: str
    after: str
    broken_clients: list[Change] = field(default_factory=list)
    regressed: list[Change] = field(default_factory=list)
    lost: list[Change] = field(default_factory=list)
    fixed: list[Change] = field(default_factory=list)
    unconfirmed: list[Change] = field(default_factory=list)
    intermittent: list[Change] = field(default_factory=list)
    waived: list[Change] = field(default_factory=list)
    gained: list[Change] = field(default_factory=list)
    other_clients: list[Change] = field(default_factory=list)
    fields: list[Change] = field(default_factory=list)
    flags: list[Change] = field(default_factory=list)
    settings: list[Change] = field(default_factory=list)
    drift: Drift | None = None
    problems: list[str] = field(default_factory=list)
    """What keeps the comparison from being whole."""
    notes: list[str] = field(default_factory=list)
    answer: str = ""
    """The one sentence. Older runs lack it."""
    next_steps: list[str] = field(default_factory=list)

    @property
    def sections(self) -> list[Section]:
        """Those that are not empty, the weightiest first."""
        sections = [
            Section("Newly broken clients", self.broken_clients, fails=True),
            Section("Regressed", self.regressed, fails=True),
            Section("No longer checked", self.lost, fails=True),
            Section("Fixed", self.fixed),
            Section("Gone, but its stored case was not rerun", self.unconfirmed),
            Section("Intermittent on both releases", self.intermittent),
            Section("New, but waived", self.waived),
            Section("Newly checked", self.gained),
            Section("Newly broken clients that were not named", self.other_clients),
            Section("Fields", self.fields),
            Section("Server flags", self.flags),
            Section("Server settings", self.settings),
        ]
        return [section for section in sections if section.changes]

    @property
    def verdict(self) -> Verdict:
        if any(section.fails for section in self.sections):
            return "fail"
        return "incomplete" if self.problems else "pass"

    @property
    def headline(self) -> str:
        counts = [f"{section.title.lower()}: {len(section.changes)}" for section in self.sections if section.fails]
        if counts or self.problems:
            return "; ".join(counts) or "the comparison is not whole"
        steady = [section for section in self.sections if section.changes is not self.intermittent]
        return "nothing got worse" if steady else "no changes"
