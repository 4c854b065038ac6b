"""Finds out whether wrong routing is the right one out of place."""

from collections.abc import Iterator

import numpy as np

from vllm_conformance.checks.routing import in_common
from vllm_conformance.reference.jobs import Realignment
from vllm_conformance.wire.routing import Routing

LAST_ROWS = 16
_FURTHEST_SHIFT = 8
_ROWS_TRIED, _LAYERS_TRIED = 64, 4
_FEWEST_CELLS = 8
_LEAVES_AT_MOST = 0.5
"""Of the experts that differ from the reference's. Near-ties always leave some, and other weights more."""


def realigned(saved: Routing, own: Routing, prompt_length: int) -> tuple[Realignment, Routing]:
    """With the routing put right, if a way fits. Both have only the MoE layers, and `own` is the reference's."""
    missed = 1 - in_common(saved, own)
    least, how, best = _LEAVES_AT_MOST * missed.sum(), None, saved
    for words, routing, kept in (*_shifted(saved, own, prompt_length), *_rearranged(saved, own)):
        # Rows that had to be filled in are no evidence.
        left = np.where(kept[:, None], 1 - in_common(routing, own), missed * _LEAVES_AT_MOST).sum()
        if left < least and missed[kept].sum() >= _FEWEST_CELLS / 2:
            least, how, best = left, words, routing
    return Realignment(1 - float(missed.mean()), own[-LAST_ROWS:, 0].copy(), how), best


_Way = tuple[str, Routing, np.typing.NDArray[np.bool_]]
"""What is wrong, the routing without that, and which of its rows come from the saved one."""


def _shifted(saved: Routing, own: Routing, prompt_length: int) -> Iterator[_Way]:
    """The best shift, of all rows or of those from some row on, as when turns were joined wrongly."""
    rows, some = np.arange(len(saved)), slice(None, None, -(-saved.shape[1] // _LAYERS_TRIED))
    as_saved = in_common(saved[:, some], own[:, some]).mean(1)

    def gains(by: int) -> np.typing.NDArray[np.float64]:
        """Of a shift that begins at each row."""
        fit = in_common(np.roll(saved[:, some], -by, 0), own[:, some]).mean(1)
        return np.where((rows + by >= 0) & (rows + by < len(rows)), fit - as_saved, 0)[::-1].cumsum()[::-1]

    sizes = dict.fromkeys([*range(1, _FURTHEST_SHIFT + 1), prompt_length - 1, prompt_length])
    tried = {by: gains(by) for size in sizes if 0 < size < len(rows) for by in (size, -size)}
    if not tried:
        return
    by = max(tried, key=lambda each: tried[each].max())
    start = 0 if tried[by][0] >= tried[by].max() - 1 else int(tried[by].argmax())
    source = np.where(rows >= start, rows + by, rows)
    kept = (source >= 0) & (source < len(rows))
    which = "the rows are" if not start else "the rows are right at first, and then"
    words = f"{which} {abs(by)} position{'s' * (abs(by) > 1)} {'late' if by > 0 else 'early'}"
    yield words, np.where(kept[:, None, None], saved[source.clip(0, len(rows) - 1)], own), kept


def _rearranged(saved: Routing, own: Routing) -> Iterator[_Way]:
    (rows, layers, slots), every_row = saved.shape, np.ones(len(saved), bool)
    some = slice(None, None, -(-rows // _ROWS_TRIED))
    order = in_common(own[some, :, None], saved[some, None, :]).mean(0).argmax(1)
    if len(set(order)) == layers and len(moved := np.flatnonzero(order != np.arange(layers))):
        how = (
            "in reverse order"
            if (np.diff(order) < 0).all()
            else f"permuted ({len(moved)} of the {layers} with experts have moved)"
        )
        yield f"the layers are {how}", saved[:, order], every_row
    yield "the rows are in reverse order", saved[::-1], every_row
    yield "the array is laid out by layer, not by row", saved.reshape(layers, rows, slots).swapaxes(0, 1), every_row
