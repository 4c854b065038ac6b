"""Counts what the reference does not compare, so that a pass says how far it reaches."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from vllm_conformance.contract.expect import note
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.own_lines import line_of

Source = Completion | Reply
"""An output, or a reply for the sake of its prompt logprobs."""

GAPS = {
    "sample": "beyond the sample that a long run takes",
    "memory": "beyond the length whose cache fits the memory",
    "grammar": "under a grammar",
    "settings": "whose processed logprobs depend on bad_words or on a default of the server's",
    "turns": "of several turns, whose processed logprobs depend on penalties or biases",
    "lone_survivor": "that came under a filter with no alternative to compare their share with",
    "images": "after an image or other media",
    "unknown_ids": "with ids that are missing or beyond the vocabulary",
    "bad_logprobs": "whose logprobs are missing or misaligned",
}
"""Reasons that leave logprobs unchecked. The report also counts those that leave no gap: `no_logprobs` (none were asked
for), `repeat` (a copy was compared), `private` (only its own clause judges it) and `unreadable` (a finding already)."""


def scored_length(source: Source) -> int:
    return len(source.token_ids) if isinstance(source, Completion) else max(len(source.prompt_ids) - 1, 0)


def is_own(source: Source) -> bool:
    return line_of(source.exchange.headers) is not None


class LeftOut:
    def __init__(self) -> None:
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, reason: str, source: Source, tokens: int | None = None) -> None:
        tokens = scored_length(source) if tokens is None else tokens
        self._counts[reason].update(sequences=1, tokens=tokens, own_tokens=tokens * is_own(source))

    @property
    def counts(self) -> dict[str, dict[str, int]]:
        return {reason: dict(counts) for reason, counts in sorted(self._counts.items())}


def note_left_out(summary: Mapping[str, Any]) -> None:
    """Tells the reader of the gaps, if there are any."""
    left_out, parts = summary["left_out"], []
    for reason, words in GAPS.items():
        if counts := left_out.get(reason):
            own = f" ({counts['own_tokens']:,} of your own traffic)" if counts["own_tokens"] else ""
            parts.append(f"{counts['tokens']:,} {words}{own}")
    if unscored := left_out.get("no_logprobs", {}).get("own_tokens"):
        parts.append(f"{unscored:,} of your own traffic that asked for no logprobs")
    if parts:
        note(f"The reference compared {summary['tokens']:,} tokens, and left out {'; '.join(parts)}.")
