"""The one sentence of a matrix."""

from collections.abc import Sequence

from vllm_conformance.results.cells import Cell, combined_verdict

LASTING = ("Nothing got worse, but", "Every fault is waived, but")
"""How the sentence of a pass begins if a fault or a broken client is only excused."""
_OPEN = ("incomplete", "not-run")
_ORDER = ("fail", *_OPEN, "pass")


def sentence(cells: Sequence[Cell]) -> str:
    """A cell's reason is the sentence of its own run."""
    if not cells:
        return "The matrix has no run."
    worst = min(cells, key=lambda each: (_ORDER.index(each.outcome), not each.reason.startswith(LASTING)))
    if len(cells) == 1:
        return f"{worst.label}: {worst.reason}"
    count = sum(each.outcome in (("fail",) if worst.outcome == "fail" else _OPEN) for each in cells)
    if combined_verdict(cells) == "pass":
        start = f"All {len(cells)} runs pass"
        return (
            f"{start}, though not cleanly in {worst.label}: {worst.reason}"
            if worst.reason.startswith(LASTING)
            else f"{start}."
        )
    verb = ("fails", "fail") if worst.outcome == "fail" else ("has no answer", "have no answer")
    which = f"{'such as' if count > 1 else 'namely'} {worst.label}"
    return f"{count} of {len(cells)} runs {verb[count > 1]}, {which}: {worst.reason}"


def next_steps(cells: Sequence[Cell]) -> list[str]:
    steps = [f"Open `{each.folder}/report.html`" for each in cells if each.outcome == "fail"][:1]
    if any(each.outcome in _OPEN for each in cells):
        steps.append("Mend what kept a run from its answer, and give the same command with the same --out to resume.")
    return steps
