"""The one sentence of a matrix."""

from collections.abc import Sequence

from vllm_conformance.results.cells import NO_BASELINE, Cell, combined_verdict

LASTING = ", but "
"""The sentence of a pass has this only if a fault or a broken client is merely excused."""
_RESERVATION = "; however, "
_OPEN = ("incomplete", "not-run")
_ORDER = ("fail", *_OPEN, "pass")


def sentence(cells: Sequence[Cell]) -> str:
    """A cell's reason is the sentence of its own run."""
    if not cells:
        return "The matrix has no run."
    worst = min(cells, key=lambda each: (_ORDER.index(each.outcome), _cleanness(each)))
    if len(cells) == 1:
        return f"{worst.label}: {worst.reason or 'It passes.'}"  # An older matrix gives no reason for a pass.
    if combined_verdict(cells) == "pass":
        start = f"All {len(cells)} runs pass"
        return (
            f"{start}." if all(_cleanness(worst)) else f"{start}, though not cleanly in {worst.label}: {worst.reason}"
        )
    count = sum(each.outcome in (("fail",) if worst.outcome == "fail" else _OPEN) for each in cells)
    verb = ("fails", "fail") if worst.outcome == "fail" else ("has no answer", "have no answer")
    which = f"{'such as' if count > 1 else 'namely'} {worst.label}"
    return f"{count} of {len(cells)} runs {verb[count > 1]}, {which}: {worst.reason}"


def _cleanness(cell: Cell) -> tuple[bool, ...]:
    """For sorting passes, the least clean first."""
    return tuple(cell.outcome != "pass" or sign not in cell.reason for sign in (LASTING, _RESERVATION))


def next_steps(cells: Sequence[Cell]) -> list[str]:
    steps = [f"Open `{each.folder}/report.html`" for each in cells if each.outcome == "fail"][:1]
    unanswered = [each for each in cells if each.outcome in _OPEN]
    if any(NO_BASELINE not in each.reason for each in unanswered):
        steps.append("Fix what kept a run from its answer, and give the same command with the same --out to resume.")
    if any(NO_BASELINE in each.reason for each in unanswered):
        steps.append("A run with no baseline cannot pass. If it is whole, make this matrix the next --baseline.")
    return steps
