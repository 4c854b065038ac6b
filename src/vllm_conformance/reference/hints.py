"""Evidence that only a live run has: alternatives, and many kinds of request to one server."""

import math
from collections.abc import Sequence

import numpy as np

from vllm_conformance.checks.parting import Parting, parting
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Track
from vllm_conformance.contract.expect import LikelyCause
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.scored import Scored

_FEWEST_TOKENS = 4
_DEEP = 64
_STANDARD_ERRORS = 8
_ROUNDING = 0.08
_CLEARLY_MORE = 1.2
_EXPLAINS = 0.35  # A cause must leave at most this share of the error.


def late_positions(failing: Sequence[Scored], everything: Sequence[Scored], tolerance: Tolerance) -> LikelyCause | None:
    """If the early positions agree, the weights and the temperature are right. The rest is told by who parts."""
    for sequences in (failing, everything):
        tokens = Track.joined([each.of_tokens().track for each in sequences])
        if part := parting(tokens, limits := tolerance.fitted(tokens.healthy_sizes)):
            return LikelyCause("late-positions", _why_they_part(part, everything, limits))
    # A few tokens after a long prompt are too few to show a parting, unless no sound sequence reaches so far.
    off = set(map(id, failing))
    sound = Track.joined([each.of_tokens().track for each in everything if id(each) not in off]).positions
    if len(sound) and (first := min(each.job.first_row + 1 for each in failing)) > max(sound.max(), _DEEP):
        return LikelyCause("late-positions", _why_they_part(Parting(first, None), everything, tolerance))
    return None


def _why_they_part(part: Parting, everything: Sequence[Scored], limits: Tolerance) -> str:
    is_off = {}
    for index, track in enumerate(each.of_tokens().track for each in everything):
        late = track.sizes[(track.positions >= part.first) & (track.positions <= (part.last or math.inf))]
        if len(late) >= _FEWEST_TOKENS:
            is_off[index] = late.mean() > limits.mean
    off = [everything[index] for index in is_off if is_off[index]]
    if off and all(each.job.is_penalised for each in off):
        return "only late positions of penalised outputs differ: a penalty that forgets or miscounts earlier tokens"
    if 2 * len(off) <= len(is_off):
        return (
            f"only late positions differ, in {len(off)} of the {len(is_off)} sequences that reach them: "
            "a wrong cache block or batch slot"
        )
    if part.last:
        return "only one stretch of late positions differs: a wrong cache block, or the edge of a prefill chunk"
    return "only late positions differ: RoPE scaling or precision, a sliding window, the cache or an attention kernel"


def scale(factor: float | None) -> LikelyCause | None:
    """The alternatives show a temperature in a few tokens, also under a filter or a bias."""
    if factor is None:
        return None
    text = f"a temperature or scale is applied: logprobs lie {factor:.2f} times as far apart as in transformers"
    return LikelyCause("logprobs-mode", text)


def slope(failing: Sequence[Scored]) -> float | None:
    """The one factor that turns the reference's gaps between alternatives into the server's, if there is one."""
    listing = [each for each in failing if each.rows]
    errors = Rows.joined([each.rows for each in listing])
    reference = Rows.joined([Rows.of(each.scores.values) for each in listing])
    reference, errors = (each.only(errors.lengths > 1) for each in (reference, errors))
    y = errors.flat - errors.spread(errors.means)
    # The server lists the tokens that its noise favoured, so only its own gaps are a fair yardstick.
    x = reference.flat - reference.spread(reference.means) + y
    if len(x) < _FEWEST_TOKENS or not x.any():
        return None
    excess = float(x @ y / (x @ x))
    left_over = np.abs(y - excess * x).mean()
    significant = abs(excess) > max(0.01, _STANDARD_ERRORS * left_over / math.sqrt(x @ x))
    # A few large errors widen the server's gaps too, but do not follow the reference's.
    significant = significant and float((x - y) @ y / (x @ x)) / excess > 0.5
    # Other weights change the gaps too, but leave far more unexplained than rounding does.
    only_scaled = left_over < max(_ROUNDING, _EXPLAINS * np.abs(y).mean()) and 1 - excess > _EXPLAINS
    return 1 / (1 - excess) if significant and only_scaled else None


def _is_off(scored: Scored) -> bool:
    tokens = scored.of_tokens().track
    return bool(tokens.sizes.sum() > _CLEARLY_MORE * tokens.healthy_sizes.sum())


def most_are_off(everything: Sequence[Scored]) -> bool:
    long_enough = [each for each in everything if len(each.positions) >= _FEWEST_TOKENS]
    return bool(long_enough) and 3 * sum(map(_is_off, long_enough)) >= 2 * len(long_enough)


def position_encoding(
    failing: Sequence[Scored], everything: Sequence[Scored], tolerance: Tolerance
) -> LikelyCause | None:
    """After a single token, no position has yet been told from another."""
    first = np.abs(Rows.joined([each.rows[:1] for each in everything if each.job.first_row == 0]).flat)
    later = np.abs(Rows.joined([each.rows[1:] for each in failing]).flat)
    if len(first) and len(later) and np.median(first) < min(_EXPLAINS * np.median(later), tolerance.sequence):
        text = "other position encoding (RoPE base or scaling) or attention, since the very first position agrees"
        return LikelyCause("late-positions", text)
    return None


def alternatives(failing: Sequence[Scored]) -> LikelyCause:
    """For when the tokens that came are right."""
    served = Rows.joined([Rows.of(each.job.served) for each in failing]).tails()
    reference = Rows.joined([Rows.of(each.scores.values) for each in failing]).tails()
    rows = served.spread(served.filled)
    ours, theirs = (each.flat[np.lexsort((each.flat, rows))] for each in (served, reference))
    if np.abs(ours - theirs).sum() < _EXPLAINS * np.abs(served.flat - reference.flat).sum():
        return LikelyCause("shifted", "the alternatives have the right logprobs, but under each other's ids")
    nothing = "nothing fits: the tokens that came are right, and only their alternatives are off"
    return scale(slope(failing)) or LikelyCause(None, nothing)
