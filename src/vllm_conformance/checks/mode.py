"""Tells a server's logprobs mode from how one position's scores react to the sampling parameters."""

import math
from collections.abc import Sequence

from vllm_conformance.contract.target import OVERWHELMING_BIAS, LogprobsMode, Word
from vllm_conformance.wire.completion import Position, Reply
from vllm_conformance.wire.request import NEUTRAL, Request

_COLD = 0.25
_CLEAR_SPREAD = 0.5
_IMPOSSIBLE_MASS = 1.5
_IMPOSSIBLE_BEST = -15.0  # Even a uniform choice among three million tokens is likelier.


def mode_variants(request: Request, word: Word, logprobs: int, with_bias: bool) -> list[Request]:
    """A neutral request, and the same with a temperature, a filter and a forced token."""
    base = request.with_params(**NEUTRAL, max_tokens=1, logprobs=logprobs, ignore_eos=True)
    forcing = {"logit_bias": {str(word.id): OVERWHELMING_BIAS}} if with_bias else {"allowed_token_ids": [word.id]}
    return [base.with_params(**change) for change in ({"max_tokens": 3}, {"temperature": _COLD}, {"top_k": 1}, forcing)]


def signs_of_processing(variants: Sequence[Reply]) -> dict[int, bool]:
    """By index of the variant: did its parameter change the scores? One that cannot tell is left out."""
    neutral, cold, *overwhelmed = (_first_position(reply) for reply in variants)
    signs = {}
    if variants[0].request.params["temperature"] == 0:  # Greedy decoding drops temperature and filters.
        cold = overwhelmed[0] = None
    if neutral and cold and _spread(neutral, cold) >= _CLEAR_SPREAD:
        signs[1] = _spread(cold, neutral) > math.sqrt(1 / _COLD) * _spread(neutral, cold)
    for index, position in enumerate(overwhelmed, start=2):
        if position is None:
            continue
        if len(position.alternatives) < 2:
            signs[index] = position.own.logprob == 0
        # Ties with the best token survive `top_k`, and could fill the whole list.
        elif (gap := position.best_first[0] - position.best_first[-1]) > 0:
            signs[index] = gap > OVERWHELMING_BIAS / 2 and position.own.logprob > position.best_first[-1]
    return signs


def look_like_logits(positions: Sequence[Position]) -> bool:
    """Most positions must say so, or a few wrong logprobs would pass as a mode."""
    bests = [position.best_first or [position.own.logprob] for position in positions]
    unnormalised = [mass(values) > _IMPOSSIBLE_MASS or values[0] < _IMPOSSIBLE_BEST for values in bests]
    return 2 * sum(unnormalised) > len(unnormalised)


def detect_mode(variants: Sequence[Reply]) -> LogprobsMode | None:
    signs = signs_of_processing(variants)
    neutral = variants[0].only
    if not signs or neutral is None or not neutral.positions:
        return None
    return LogprobsMode(processed=2 * sum(signs.values()) >= len(signs), logits=look_like_logits(neutral.positions))


def mass(logprobs: Sequence[float]) -> float:
    return sum(math.exp(min(logprob, 100)) for logprob in logprobs)


def _first_position(reply: Reply) -> Position | None:
    return reply.only.positions[0] if reply.only and reply.only.positions else None


def _spread(position: Position, other: Position) -> float:
    # The last place may hold a sampled token from anywhere in the vocabulary.
    depth = min(len(position.alternatives), len(other.alternatives)) - 2
    return position.best_first[0] - position.best_first[depth] if depth > 0 else 0.0
