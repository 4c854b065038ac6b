"""Teacher scoring, held against the ordinary prompt logprobs of the same prompt.

A case holds plain requests with a `prompt_logprob_start`. The ids to score are taken from those prompt logprobs.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap

import numpy as np
from hypothesis import strategies as st

from vllm_conformance.checks.agreement import weighed_difference
from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.prefixes import cacheable_length
from vllm_conformance.strategies.tokens import long_text, real_text
from vllm_conformance.wire.completion import Position, Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.table import Floats
from vllm_conformance.wire.teacher import PADDING, ROWS, START, rows_of, teacher_scores

_ALTERNATIVES, _FEW_ALTERNATIVES, _LONG_PROMPT = 19, 2, 64
_AROUND_A_CUT = 16
_FEWEST_FOR_A_MASS = 10

_Pairs = list[tuple[float, float]]
"""For each id at one position: its teacher score and its prompt logprob."""


def _from(prompt: list[int], start: int | None) -> Request:
    return Request("generate", prompt, GREEDY | {"max_tokens": 1}).with_params(**{START: start})


@st.composite
def short_prompts(draw: st.DrawFn, target: Target) -> list[Request]:
    """From the first row, from a later one, and the last alone. One has a temperature, which must not count."""
    whole, later, last = (draw(real_text(target, 12, 32, nth)) for nth in range(3))
    return [
        _from(whole, None),
        _from(later, draw(st.integers(3, 8))).with_params(temperature=0.5, max_tokens=3),
        _from(last, len(last) - 2),
    ]


@st.composite
def cached_prompts(draw: st.DrawFn, target: Target) -> list[Request]:
    """One must compute its cached tokens again. The other starts where they end, and may use them."""
    cached = cacheable_length(target) // target.block_size * target.block_size
    prompt = draw(long_text(target, cached + min(target.block_size - 1, 15), nth=3))
    return [_from(prompt, None), _from(prompt, cached).with_params(skip_reading_prefix_cache=False)]


@st.composite
def chunked_prompts(draw: st.DrawFn, target: Target) -> list[Request]:
    """The rows of one lie on both sides of the first cut, and those of the other after it."""
    assert target.prefill_chunk
    prompt = draw(long_text(target, target.prefill_chunk + draw(st.integers(_AROUND_A_CUT, 36)), nth=4))
    return [_from(prompt, max(target.prefill_chunk - _AROUND_A_CUT, 0)), _from(prompt, target.prefill_chunk + 2)]


def expect_teacher_scores(
    server: Server, target: Target, case: Sequence[Request], send: Callable[[list[Request], Request], list[Reply]]
) -> None:
    """`send` gets the requests to send, and the last one that has scored a prompt of theirs in the ordinary way."""
    is_long = any(len(each.prompt) > _LONG_PROMPT for each in case)
    count = min(_FEW_ALTERNATIVES if is_long else _ALTERNATIVES, target.max_logprobs)
    plain = {tuple(each.prompt): cold(scoring_request(each.prompt, count)) for each in case}
    baselines = dict(zip(plain, server.send(list(plain.values())), strict=True))
    known = {prompt: reply.prompt_positions for prompt, reply in baselines.items()}
    if not all(positions and all(each.by_token for each in positions) for positions in known.values()):
        return  # `logprobs.prompt` reports that.
    asked = [_with_rows(each, known[tuple(each.prompt)], target) for each in case]
    singly, by_mass = [], []
    for reply in send(asked, plain[tuple(case[-1].prompt)]):
        if expect_ok(reply) and reply.readable and (scores := _sound_scores(reply, target)) is not None:
            prompt = tuple(reply.prompt_ids)
            rows = _paired(reply, scores, known[prompt])
            singly.append(Comparison(reply, baselines[prompt], [[*starmap(weighed_difference, row)] for row in rows]))
            by_mass.append(Comparison(reply, baselines[prompt], [*map(_mass_difference, rows)]))
    if expect_close("scores of the chosen ids", singly, target.tolerance) and not target.mode.logits:
        expect_close("probability mass of the chosen ids", by_mass, target.tolerance)


def _with_rows(request: Request, positions: list[Position], target: Target) -> Request:
    """The prompt's own token and the best ones. Their order turns from row to row, and some rows are padded."""
    rows, scored = [], positions[request.params.get(START, 0) :]
    if not target.has("teacher_rows"):
        listed = Counter(token_id for position in scored for token_id in position.by_token or ())
        return request.with_params(**{ROWS: [each for each, _ in listed.most_common(min(target.max_logprobs, 20))]})
    for nth, position in enumerate(scored):
        ids = list(position.by_token or ())
        ids = (ids[nth % len(ids) :] + ids[: nth % len(ids)])[: target.max_logprobs]
        rows.append(ids[:1] if nth % 4 == 1 else [PADDING, *ids[1:]] if nth % 4 == 3 else ids)
    return replace(request, params=request.params | {ROWS: rows})


def _sound_scores(reply: Reply, target: Target) -> Floats | None:
    rows, check = rows_of(reply.request), expect(reply)
    width = max(map(len, rows))
    try:
        scores = teacher_scores(reply)
    except ValueError as error:
        check.that("prompt_token_id_logprobs", False, expected="an array of float32", observed=error)
        return None
    if not check.equal("shape of the scores", observed=list(scores.shape), expected=[len(rows), width]):
        return None
    padded = np.array([row + [PADDING] * (width - len(row)) for row in rows]) == PADDING
    in_range = np.isfinite(scores) & ((scores <= target.tolerance.slack) | target.mode.logits)
    sound = np.asarray(np.where(padded, scores == -np.inf, in_range).all(axis=1))
    expected = "-inf for padding, and a logprob for each id"
    check.at_each("row of scores", sound, expected=expected, observed=scores, place="row {}".format)
    return scores if sound.all() else None


def _paired(reply: Reply, scores: Floats, positions: list[Position]) -> list[_Pairs]:
    """For each prompt token after the first. Those before the start have none."""
    start = reply.request.params.get(START, 0)
    paired: list[_Pairs] = [[] for _ in range(start)]
    for ids, row, position in zip(rows_of(reply.request), scores.tolist(), positions[start:], strict=True):
        known = position.by_token or {}
        paired.append([(row[nth], known[each]) for nth, each in enumerate(ids) if each in known])
    return paired


def _mass_difference(row: _Pairs) -> list[float]:
    """Noise mostly moves mass between the best tokens, so a small steady error shows first in their sum. Of only a
    few, noise would have picked those that it favoured."""
    return [float(np.subtract(*np.logaddexp.reduce(row)))] if len(row) >= _FEWEST_FOR_A_MASS else []
