"""A run's logprobs in plain words: their mode, their gap to the reference, and where trainers would draw the line.

A figure past a trainer's threshold is marked. It never bears on the verdict: rounding alone can pass one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

MODES = {
    "raw_logprobs": "the model's own, before temperature, penalties and filters",
    "processed_logprobs": "after temperature, penalties and filters",
    "raw_logits": "NOT logprobs: the model's scores, not normalised",
    "processed_logits": "NOT logprobs: scores after temperature, penalties and filters, not normalised",
    "unknown": "the server returned too few to tell",
}
LABELS = {
    "mean_abs_diff": "mean gap",
    "p99_abs_diff": "99th percentile of the gap",
    "max_abs_diff": "largest gap",
    "mean_exp_abs_diff": "mean of exp(gap)",
    "kl_k3": "KL divergence (k3)",
    "signed_bias": "bias (reference - server)",
    "mean_abs_probability_diff": "mean gap in probability",
}
LEGEND = (
    "A token's gap is the absolute difference between the server's logprob and the reference's. "
    "The trainers' thresholds are their own guidance or test limits, and do not decide the verdict."
)


@dataclass(frozen=True)
class Threshold:
    whose: str
    limit: float

    def __str__(self) -> str:
        return f"{self.whose}'s {self.limit:g}"


THRESHOLDS = {
    "mean_abs_diff": (Threshold("SkyRL", 0.05), Threshold("vime", 0.1)),
    "mean_exp_abs_diff": (Threshold("NeMo-RL", 1.05),),
    "kl_k3": (Threshold("prime-rl nightly", 0.0005), Threshold("NeMo-RL", 0.001), Threshold("prime-rl", 0.015)),
    # verl calls less than 0.005 normal, but only more than 0.01 a fault.
    "mean_abs_probability_diff": (Threshold("verl", 0.01),),
}
"""They are the trainers', not a run's, so a stored run is marked by these too, whatever text it holds."""


@dataclass(frozen=True)
class Figure:
    value: float
    thresholds: tuple[Threshold, ...] = ()

    @property
    def past(self) -> list[Threshold]:
        return [each for each in self.thresholds if self.value > each.limit]

    @property
    def mark(self) -> str:
        """Such as `past SkyRL's 0.05, vime's 0.1`. It is empty if the figure is past none."""
        return f"past {listed(self.past)}" if self.past else ""

    def __str__(self) -> str:
        """With as many digits as it takes not to read like a threshold that it is past."""
        shown = (f"{self.value:.{digits}f}" for digits in range(4, 10))
        return next((text for text in shown if all(float(text) > each.limit for each in self.past)), repr(self.value))


@dataclass(frozen=True)
class Row:
    key: str
    """Its name in report.json."""
    label: str
    figures: list[Figure]
    """One for each of the table's columns."""

    @property
    def thresholds(self) -> str:
        return listed(self.figures[0].thresholds)

    @property
    def past(self) -> bool:
        return any(each.past for each in self.figures)


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[Row]

    def mark(self, row: Row) -> str:
        """Whose thresholds the row is past, and in which column if there are several. It is empty for most."""
        if len({each.mark for each in row.figures}) == 1:
            return row.figures[0].mark
        marked = zip(self.columns, row.figures, strict=True)
        return "; ".join(f"{figure.mark} with {column}" for column, figure in marked if figure.past)


def listed(thresholds: Iterable[Threshold]) -> str:
    return ", ".join(map(str, thresholds))


def logprobs_mode(server: Mapping[str, Any]) -> str:
    """Such as `processed_logprobs (after temperature, ...)`. It is empty if the run did not get to ask."""
    if not (mode := server.get("logprobs_mode")) or server.get("frontend") == "megatron":
        return ""
    return f"{mode} ({MODES[mode]})" if mode in MODES else str(mode)


def logprob_gap(reference: Mapping[str, Any]) -> str:
    """One sentence. It is empty if no sampled token was compared with the reference."""
    if "mean_abs_diff" not in (own := reference.get("rollouts") or {}):
        return ""
    gap = f"Logprobs differ from transformers' by {own['mean_abs_diff']:.2g} on average over {own['tokens']:,} tokens"
    if replayed := reference.get("rollouts_replayed"):
        gap += f" ({replayed['mean_abs_diff']:.2g} with the server's routing replayed)"
    if rounding := reference.get("rounding"):  # Older runs lack it.
        about = "an estimated " if rounding["estimated"] else ""
        gap += f"; {rounding['precision']} rounding and noise explain {about}{rounding['mean_abs_diff']:.2g}"
    return f"{gap}."


def mismatch_table(reference: Mapping[str, Any]) -> Table | None:
    if not (own := reference.get("rollouts")):
        return None
    replayed = reference.get("rollouts_replayed")
    columns = {"own routing": own, "replayed routing": replayed} if replayed else {"value": own}
    rows = [
        Row(key, label, [Figure(column[key], THRESHOLDS.get(key, ())) for column in columns.values()])
        for key, label in LABELS.items()
        if all(key in column for column in columns.values())
    ]
    title = f"Logprobs against transformers in {reference.get('dtype')}, over {own['tokens']:,} sampled tokens"
    return Table(title, list(columns), rows)


def past_thresholds(reference: Mapping[str, Any]) -> str:
    """One sentence, for a view that has no room for the table. It is empty if no figure is past a threshold."""
    if not (table := mismatch_table(reference)):
        return ""
    return _past(
        f"{row.label} {' and '.join(str(each) for each in row.figures if each.past)} is {table.mark(row)}"
        for row in table.rows
        if row.past
    )


def audit_rows(metrics: Mapping[str, Any]) -> list[Row]:
    """For one entry of `report.audit["metrics"]`. A row's key is the trainer's own name for it, and has one figure."""
    return [
        Row(each["name"], f"{each['trainer']}: {each['name']}", [Figure(each["value"], _limit_of(each))])
        for each in metrics["values"]
    ]


def audit_past_thresholds(audit: Mapping[str, Any]) -> str:
    """Like `past_thresholds`."""
    rows = (row for metrics in audit.get("metrics", ()) for row in audit_rows(metrics))
    return _past(f"{row.key} {row.figures[0]} is {row.figures[0].mark}" for row in rows if row.past)


def _limit_of(metric: Mapping[str, Any]) -> tuple[Threshold, ...]:
    return () if metric["limit"] is None else (Threshold(metric["trainer"].replace(", ", " and "), metric["limit"]),)


def _past(parts: Iterable[str]) -> str:
    return f"Trainers' own thresholds (for information only): {text}." if (text := "; ".join(parts)) else ""
