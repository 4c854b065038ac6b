"""How deep a run went, counted from the replies that came."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from vllm_conformance.wire.completion import Reply

_FIGURES = ("longest_output", "longest_context", "largest_group", "largest_crowd", "most_turns")
_REMEMBERED_SPANS = 4096


@dataclass
class DepthReached:
    """It takes the replies of one process, in the order in which they ended."""

    figures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_FIGURES, 0))
    _spans: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_SPANS))
    _prompt: list[int] = field(default_factory=list)
    _output: list[int] = field(default_factory=list)
    _group_ends: float = 0.0
    _members: int = 0
    _turns: int = 0

    def add(self, reply: Reply) -> None:
        """Probes and private requests are left out, since no rule judges their outputs."""
        exchange, prompt = reply.exchange, reply.prompt_ids
        if exchange.purpose in ("probe", "private") or not reply.completions:
            return
        output = max((each.token_ids for each in reply.completions), key=len)
        if not (prompt and prompt == self._prompt and exchange.started < self._group_ends):
            self._members, self._group_ends = 0, exchange.ended
        self._members += len(reply.completions) if reply.request.params.get("temperature") != 0 else 0
        so_far = self._prompt + self._output
        self._turns = 1 + self._turns * (len(prompt) > len(so_far) and prompt[: len(so_far)] == so_far)
        self._prompt, self._output = prompt, output
        self._raise(longest_output=len(output), longest_context=len(prompt) + len(output))
        self._raise(largest_group=max(self._members, 1), most_turns=self._turns)
        if len(self._spans) == _REMEMBERED_SPANS:
            self._count_the_crowd(keep=_REMEMBERED_SPANS // 4)
        self._spans.append((exchange.started, exchange.ended))

    def merge(self, other: "DepthReached") -> None:
        self._raise(**other.to_json())

    def to_json(self) -> dict[str, int]:
        self._count_the_crowd(keep=len(self._spans))
        return dict(self.figures)

    def _count_the_crowd(self, keep: int) -> None:
        if self._spans:
            starts, ends = np.sort(np.array(self._spans).T)
            self._raise(largest_crowd=int((np.arange(len(starts)) + 1 - np.searchsorted(ends, starts)).max()))
        while len(self._spans) > keep:
            self._spans.popleft()

    def _raise(self, **found: int) -> None:
        self.figures |= {name: max(self.figures[name], value) for name, value in found.items()}
