"""Follows each fault through the runs of one series."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from vllm_conformance.results.harm import gravity
from vllm_conformance.results.trend.night import Name, Night, Sighting

Status = Literal["new", "lasting", "seen once", "comes and goes", "gone"]
SEEN, CLEAN, UNCHECKED = "x", ".", "?"

SETTLED = 14
"""A fault that came and went is called lasting, or gone, after at least so many checks in a row that agree."""


@dataclass(frozen=True)
class History:
    fault: Sighting
    """As it was last seen."""
    course: str
    """SEEN, CLEAN or UNCHECKED for each run."""
    first_seen: datetime
    """A baseline may have handed on a date from before the first run."""
    since: datetime
    """When its latest unbroken spell began."""
    status: Status

    @property
    def first(self) -> int:
        return self.course.index(SEEN)

    @property
    def last(self) -> int:
        return self.course.rindex(SEEN)

    @property
    def spell_start(self) -> int:
        return _spell_start(self.course)

    @property
    def seen(self) -> int:
        return self.course.count(SEEN)

    @property
    def checks(self) -> int:
        return self.seen + self.course.count(CLEAN)

    @property
    def in_latest(self) -> bool:
        return self.course.endswith(SEEN)

    @property
    def is_open(self) -> bool:
        """The last run that could check it showed it."""
        return self.course.rstrip(UNCHECKED).endswith(SEEN)

    @property
    def is_known(self) -> bool:
        """It is in the catalogue, and fails no run."""
        return self.fault.standing == "known"


@dataclass
class _Trail:
    fault: Sighting
    names: set[Name]
    seen: dict[int, Sighting] = field(default_factory=dict)


def histories(nights: Sequence[Night], dated: bool) -> list[History]:
    """The most harmful first. Without `dated` the runs are in another order than time's."""
    found = [_history(trail, nights, dated) for trail in _trails(nights)]
    return sorted(found, key=lambda each: (gravity(each.fault.harm), not each.is_open, -each.last, -each.seen))


def _trails(nights: Sequence[Night]) -> list[_Trail]:
    """From the latest run back, so that faults are told apart just as that run's own page tells them."""
    trails: list[_Trail] = []
    for nth, night in reversed(list(enumerate(nights))):
        later = list(trails)
        for sighting in night.sightings:
            if not (same := [each for each in later if each.names & sighting.names]):
                trails.append(_Trail(sighting, set(sighting.names), {nth: sighting}))
            for trail in same:
                trail.seen.setdefault(nth, sighting)
            if len(same) == 1:
                same[0].names |= sighting.names
    return trails


def _history(trail: _Trail, nights: Sequence[Night], dated: bool) -> History:
    course = _course(trail, nights)
    first, start = course.index(SEEN), _spell_start(course)
    handed = {nth: each.first_seen for nth, each in trail.seen.items() if each.first_seen and dated}
    first_seen, since = min([nights[first].started, *handed.values()]), nights[start].started
    # A baseline need not be the night before, so its date counts only as far back as no run here contradicts it.
    clean = course.rfind(CLEAN, 0, start)
    older = (when for nth, when in handed.items() if nth >= start and (clean < 0 or when > nights[clean].started))
    since = min([since, *older])
    seen_earlier = SEEN * (first_seen < nights[0].started and dated)
    status = _status(seen_earlier + course, is_older=since < nights[start].started)
    return History(trail.fault, course, first_seen, since, status)


def _course(trail: _Trail, nights: Sequence[Night]) -> str:
    course = ""
    nearest = min(trail.seen)
    for nth, night in enumerate(nights):
        if nth in trail.seen:
            course, nearest = course + SEEN, nth
            continue
        clause, key = trail.seen[nearest].shown_by
        # A fault that has come since can hide an older one of the same clause.
        newer = set(night.keys.get(clause, ())) - set(nights[nearest].keys.get(clause, ()))
        course += CLEAN if night.checked.covers(clause, key) and not (newer and nth > nearest) else UNCHECKED
    return course


def _spell_start(course: str) -> int:
    return course.index(SEEN, course.rfind(CLEAN, 0, course.rindex(SEEN)) + 1)


def _status(course: str, is_older: bool) -> Status:
    checks = course.replace(UNCHECKED, "")
    pause = max(map(len, checks.strip(CLEAN).split(SEEN)))
    # A rare fault has stayed away for long before, so its absence proves less.
    steady = max(SETTLED, 2 * pause) if checks.endswith(CLEAN) else SETTLED
    if pause and len(set(checks[-steady:])) > 1:
        return "comes and goes"
    if checks.endswith(CLEAN):
        return "gone"
    if checks.count(SEEN) > 1 or is_older:
        return "lasting"
    return "new" if CLEAN in checks and course.endswith(SEEN) else "seen once"
