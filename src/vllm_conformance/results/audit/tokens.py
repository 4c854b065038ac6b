"""A rollout's tokens, coloured by their gap, for `templates/audit.html`."""

from bisect import bisect_right
from typing import Any, NamedTuple

from vllm_conformance.results.report import Report

_TIMES_HEALTHY = (4, 8, 16, 32)
_LEAST_HEALTHY = 0.005


class Token(NamedTuple):
    text: str
    classes: str
    details: str


def steps(report: Report) -> list[float]:
    """The gaps at which the colour deepens. A healthy token's seldom reaches the first."""
    healthy = max(report.audit["gap"]["healthy"] or 0.0, _LEAST_HEALTHY)
    return [float(f"{times * healthy:.2g}") for times in _TIMES_HEALTHY]


def coloured(shown: dict[str, Any], side: str, steps: list[float]) -> list[Token]:
    columns = (shown[name] for name in ("text", "token_ids", "kinds", "logprobs"))
    tokens = []
    for position, (text, token, kind, logprob, gap) in enumerate(
        zip(*columns, shown["gaps"][side], strict=True), shown["first"]
    ):
        details = f"position {position}, id {token}"
        details += "" if logprob is None else f", the engine's logprob {logprob:.4g}"
        if gap is None:
            classes, details = kind, f"{details}, {'not compared' if kind == 'trained' else kind}"
        else:
            classes, details = f"gap{bisect_right(steps, abs(gap))}", f"{details}, the {side}'s gap {gap:+.3g}"
        tokens.append(Token(text, classes + " change" * (position == shown["change"]), details))
    return tokens
