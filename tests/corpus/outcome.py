"""Sets an audit's findings beside what was planted."""

import re
from dataclasses import dataclass
from functools import partial

from corpus.cases import CASES, DoesNotApplyError
from corpus.checkpoints import checkpoint
from corpus.store import RECORDED, recorded

_NEAR = {"temperature": 0.06, "top_k": 3, "top_p": 0.03, "min_p": 0.015, "position": 16}
"""How near a named value must be to the planted one."""


def files_of(model, folder=RECORDED):
    """Each case that the folder has the batches for, by name."""
    files = {}
    for name, build in CASES.items():
        try:
            files[name] = build(partial(recorded, model, folder=folder))
        except (FileNotFoundError, DoesNotApplyError):
            continue
    return files


def models_of(file, model):
    return [model if name is None else str(checkpoint(model, name)) for name in file.models]


@dataclass(frozen=True)
class Outcome:
    named: list[str | None]
    """The cause of each finding."""
    missed: set[str]
    blamed_wrongly: set[str]
    excused: set[str]
    """Planted, too faint to be sure of, and not listed."""
    value: str | None
    """As the findings name it."""
    problems: list[str]
    """Empty if the audit said what it should."""


def outcome_of(file, report):
    named, found = [each.cause for each in report.findings], {}
    for finding in report.findings:
        found.setdefault(finding.cause, set()).update(finding.rollouts)
    unlisted = {each for cause, ids in file.planted.items() for each in ids - found.get(cause, set())}
    wrongly = {each for cause, ids in found.items() for each in ids - file.planted.get(cause, set())}
    missed, story = unlisted - file.faint, " ".join(each.likely_cause or "" for each in report.findings)
    value, is_near = _value_in(story, *file.value) if file.value else (None, True)
    verdict = "fail" if file.planted else "pass"
    checks = {
        f"the verdict is {report.verdict}": report.verdict == verdict,
        f"the causes are {named}": sorted(named, key=str) == sorted(file.planted),
        f"{len(missed)} rollouts at fault are not listed": not missed,
        f"{len(wrongly)} rollouts are listed wrongly": not wrongly,
        f"the value is {value}, not {file.value}": is_near,
    }
    problems = [problem for problem, holds in checks.items() if not holds]
    return Outcome(named, missed, wrongly, unlisted & file.faint, value, problems)


def _value_in(story, word, planted):
    """The first number that follows the word, and whether it is near the planted one."""
    if planted is None:
        return (word.lstrip("/"), True) if re.search(rf"{re.escape(word)}\b", story) else (None, False)
    if not (found := re.search(rf"{word}[a-z ]{{1,16}}(\d[\d,]*(?:\.\d+)?)", story)):
        return None, False
    value = float(found[1].replace(",", ""))
    return f"{word} {value:g}", abs(value - planted) <= _NEAR[word]
