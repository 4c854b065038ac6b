"""Names the likely cause of a disagreement, where its pattern shows one."""

import math
from collections.abc import Sequence

import numpy as np

from vllm_conformance.checks.parting import parting
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Track
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.scored import Scored

_FEWEST_TOKENS = 4
_STANDARD_ERRORS = 8
_ROUNDING = 0.08
_CLEARLY_MORE = 1.2
_EXPLAINS = 0.35  # A cause must leave at most this share of the error.


def likely_cause(failing: Sequence[Scored], everything: Sequence[Scored]) -> str | None:
    """Looks at the tokens that came, in the sequences that disagree."""
    served = [Rows.of(each.job.served).firsts for each in failing]
    reference = [Rows.of(each.scores.values).firsts for each in failing]
    if sum(map(len, served)) < _FEWEST_TOKENS:
        return None
    if late := _late_positions(failing, everything):
        return late
    ours, theirs = np.concatenate(served), np.concatenate(reference)
    guesses = {
        "the request's temperature is applied to the logprobs": np.concatenate(
            [each.scores.tempered for each in failing]
        ),
        "the request's temperature is not applied to the logprobs": np.concatenate(
            [each.scores.untempered for each in failing]
        ),
        "the logprobs are shifted by one position, late": np.concatenate([np.roll(each, 1) for each in reference]),
        "the logprobs are shifted by one position, early": np.concatenate([np.roll(each, -1) for each in reference]),
        f"a constant offset of {np.median(ours - theirs):+.2f}": theirs + np.median(ours - theirs),
    }
    if (slope := _slope(failing)) is not None:
        return f"a temperature or scale is applied: the gaps between logprobs are {slope:.2f} times the reference's"
    errors = {cause: float(np.median(np.abs(ours - guess))) for cause, guess in guesses.items()}
    cause = min(errors, key=errors.__getitem__)
    if errors[cause] < min(_EXPLAINS * float(np.median(np.abs(ours - theirs))), 3 * _ROUNDING):
        return cause
    return _late_positions(everything, everything) or _different_model(failing, everything)


def _late_positions(sequences: Sequence[Scored], everything: Sequence[Scored]) -> str | None:
    """If the early positions agree, the weights and the temperature are right."""
    tokens = Track.joined([each.of_tokens().track for each in sequences])
    limits = Tolerance.for_reference(0.0, "float32", False, {}).fitted(tokens.healthy_sizes)
    if (part := parting(tokens, limits)) is None:
        return None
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


def _slope(failing: Sequence[Scored]) -> float | None:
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


def _different_model(failing: Sequence[Scored], everything: Sequence[Scored]) -> str | None:
    long_enough = [each for each in everything if len(each.positions) >= _FEWEST_TOKENS]
    if 3 * sum(map(_is_off, long_enough)) < 2 * len(long_enough):
        return None
    # After a single token, no position has yet been told from another.
    first = np.abs(Rows.joined([each.rows[:1] for each in everything if each.job.first_row == 0]).flat)
    later = np.abs(Rows.joined([each.rows[1:] for each in failing]).flat)
    if len(first) and len(later) and np.median(first) < _EXPLAINS * np.median(later):
        return "other position encoding (RoPE base or scaling) or attention, since the very first position agrees"
    return "other weights, or another revision or quantisation of them"
