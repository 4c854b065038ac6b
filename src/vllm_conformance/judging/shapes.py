"""The fields, flags and settings that differ between two servers, and how far their logprobs lie apart."""

import statistics
from collections.abc import Iterator, Mapping

from vllm_conformance.checks.agreement import weighed_difference
from vllm_conformance.checks.closeness import rule_on_mean
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.results.changes import Change, Drift
from vllm_conformance.results.surface import Shape

_ENOUGH_OBJECTS = 3
_SETTINGS = ("frontend", "logprobs_mode", "context_length", "block_size")


def reply_changes(before: Mapping[str, Shape], after: Mapping[str, Shape]) -> Iterator[Change]:
    """What a reply holds depends on its request. So a field is gone only if it was always there, and now never."""
    for place in sorted(before.keys() & after.keys()):
        old, new = before[place], after[place]
        enough = min(old.count, new.count) >= _ENOUGH_OBJECTS
        for name in sorted(old.members.keys() | new.members.keys()):
            was, now = old.members.get(name), new.members.get(name)
            is_field = enough and name.isidentifier()
            if was and now:
                telling = "null" not in was.types + now.types or min(was.count, now.count) >= _ENOUGH_OBJECTS
                if telling and set(was.types).isdisjoint(now.types):
                    yield Change(place + name, f"retyped from {_either(was.types)} to {_either(now.types)}")
            elif was and is_field and was.count == old.count:
                yield Change(place + name, "removed")
            elif now and is_field and now.count == new.count:
                yield Change(place + name, f"added ({_either(now.types)})")


def _either(types: list[str]) -> str:
    return " or ".join(sorted(types))


def listed_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    """Between two declared lists, if there are two. What can break a caller comes first."""
    if not (before and after):
        return []
    kept = [name for name in before if name in after and before[name] != after[name]]
    return [
        *(Change(name, "removed") for name in before if name not in after),
        *(Change(name, _retyped(before[name], after[name])) for name in kept),
        *(Change(name, f"added ({after[name]})") for name in after if name not in before),
    ]


def _retyped(before: str, after: str) -> str:
    old, new = before.split(" or "), after.split(" or ")
    if set(old).isdisjoint(new):
        return f"retyped from {before} to {after}"
    gone, come = [each for each in old if each not in new], [each for each in new if each not in old]
    parts = [gone and f"no longer takes {' or '.join(gone)}", come and f"also takes {' or '.join(come)}"]
    return f"retyped: {'; '.join(part for part in parts if part)}"


def setting_changes(before: StoredRun, after: StoredRun) -> list[Change]:
    old, new = before.report.server, after.report.server
    differing = (name for name in _SETTINGS if name in old and name in new and old[name] != new[name])
    return [Change(name, f"was {old[name]}, is {new[name]}", name == "logprobs_mode") for name in differing]


def drift(before: StoredRun, after: StoredRun) -> Drift | None:
    old, new = before.surface.scores, after.surface.scores
    sizes = [abs(a - b) for text in old.keys() & new.keys() for a, b in zip(old[text], new[text], strict=False)]
    if not sizes or before.target.mode.logits != after.target.mode.logits:
        return None
    noise = max(before.target.tolerance.noise, after.target.tolerance.noise)
    return Drift(len(sizes), round(statistics.fmean(sizes), 6), round(max(sizes), 6), round(noise, 6))


def moved_logprobs(before: StoredRun, after: StoredRun) -> list[Change]:
    """Two servers of one checkpoint are held to what one is held to against itself. Without `--model`, the weights
    may have been trained in between."""
    old, new = before.surface.scores, after.surface.scores
    kinds = {(run.target.mode.logits, run.target.precision) for run in (before, after)}
    first, second = (run.report.settings.get("weights") for run in (before, after))
    if not (before.model and after.model) or len(kinds) > 1 or (first and second and first != second):
        return []
    sizes = [abs(each) for text in old.keys() & new.keys() for each in map(weighed_difference, old[text], new[text])]
    rulings = [rule_on_mean(sizes, run.target.tolerance) for run in (before, after)]
    if not all(ruling and not ruling.holds for ruling in rulings) or not rulings[1]:
        return []
    return [Change("logprobs of the same texts", f"{rulings[1].observed}; expected {rulings[1].expected}")]
