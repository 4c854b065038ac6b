"""Computes rollouts again by prefill on a cold cache, and compares them with what decoding gave, by position."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.endings import expect_ok, token_limit
from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.checks.streams import expect_no_error
from vllm_conformance.checks.track import Floats, Integers
from vllm_conformance.contract.expect import expect, not_applicable, note
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.wire.completion import Completion, Reply, completions_of
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

_ALWAYS_WHOLE = 1024
_EVEN_SPOTS, _LAST_SPOTS, _UNCACHED_SPOTS, _SPOTS_AT_ONCE = 128, 32, 16, 16
"""Where prompt logprobs for a whole long output could exhaust the server's memory, it is re-scored at these many
positions instead, with one request each."""
_PLAIN_DEPTH, _MOST_DISCOUNT = 5.0, 3.0
_PLAIN_POSITIONS = 512
_UNCAPPED = "a hidden limit on outputs. One in the model's generation_config.json is allowed for, if you give --model"


def _growth(positions: Integers | int) -> Floats:
    """Rounding may grow with the context: to 1.6 times at 8,192, and twice at 32,768."""
    return np.asarray(np.maximum(positions / _PLAIN_POSITIONS, 1.0) ** (1 / 6))


def limits_at(target: Target, position: int = 0) -> Tolerance:
    """For the server against itself."""
    tolerance = target.tolerance.allowing(target.depth.noise)
    return replace(tolerance, widening=tolerance.widening * float(_growth(position)))


def whole_outputs(replies: Sequence[Reply], target: Target) -> list[Completion]:
    """Those that have their due length and the logprobs asked for. Only the others count as checks."""
    whole = []
    for each in completions_of(filter(expect_no_error, replies)):
        count, due, scores = len(each.token_ids), token_limit(each, target), len(each.columns or ())
        if count != due:
            unknown_cap = count < due and "max_tokens" not in each.params and not target.model
            check = expect(each, where=f"finish_reason {each.finish_reason}", cause=_UNCAPPED if unknown_cap else None)
            check.equal("number of tokens", observed=count, expected=due)
        elif each.finish_reason != "length":
            expect(each).equal("finish reason", observed=each.finish_reason, expected="length")
        elif "logprobs" in each.params and not each.table:
            observed = f"{scores} for {count} tokens" + ", some of other tokens or masked" * (scores == count)
            expect(each).that("logprobs", False, expected="one for each token", observed=observed)
        else:
            whole.append(each)
    return whole


def expect_rescored(server: Server, target: Target, transcripts: Sequence[Sequence[Completion]]) -> bool:
    """The last output of a transcript has the earlier ones in its prompt."""
    server = replace(server, purpose="private")  # No reply rule need go through the same tokens again.
    whole = [each for each in transcripts if _can_take_whole(each[-1], target)]
    at_once = max(target.depth.room // max((len(_tokens(each[-1])) for each in whole), default=1), 1)
    comparisons = []
    for start in range(0, len(whole), at_once):
        comparisons += _as_prompts(server, target, whole[start : start + at_once])
    for transcript in (each for each in transcripts if not _can_take_whole(each[-1], target)):
        comparisons += _at_spots(server, target, transcript)
    return expect_close("rescored logprobs", comparisons, limits_at(target))


def _tokens(output: Completion) -> list[int]:
    return output.prompt_ids + output.token_ids


def _can_take_whole(output: Completion, target: Target) -> bool:
    is_short = len(output.prompt_ids) + len(output.token_ids) <= _ALWAYS_WHOLE
    return target.has("prompt_logprobs") and (is_short or target.depth.whole_rescoring)


def _as_prompts(server: Server, target: Target, transcripts: Sequence[Sequence[Completion]]) -> list[Comparison]:
    """Each reply is dropped once it is compared, since prompt logprobs are large."""
    alternatives, found = min(int(target.shifts_scores), target.max_logprobs), {}

    def compare(index: int, reply: Reply) -> None:
        found[index] = _with_prompt_logprobs(transcripts[index], reply, target)

    prompts = [_tokens(each[-1])[: target.context_length - 1] for each in transcripts]
    server.feed([cold(scoring_request(prompt, alternatives)) for prompt in prompts], compare)
    return [comparison for index in sorted(found) for comparison in found[index]]


def _with_prompt_logprobs(transcript: Sequence[Completion], reply: Reply, target: Target) -> list[Comparison]:
    if not (expect_ok(reply) and reply.readable):
        return []
    again, due = reply.prompt_table, len(reply.prompt_ids) - 1
    if len(again) != due:
        expect(reply).equal("prompt tokens that have a logprob", observed=len(again), expected=due)
        return []
    evidence, comparisons = Reply(reply.exchange, reply.request), []
    for output in transcript:
        rows = slice(len(output.prompt_ids) - 1, len(output.prompt_ids) - 1 + len(output.token_ids))
        values = again.own.logprobs[rows]
        if target.shifts_scores:  # Before 0.26 prompts get logprobs even then, so only distances from the best compare.
            values = values - again.best[rows] + output.table.best[: len(values)]
        differences = _weighed(output, np.arange(len(values)), values)
        comparisons.append(Comparison(output, evidence, differences[:, None].tolist()))
    return comparisons


def _at_spots(server: Server, target: Target, transcript: Sequence[Completion]) -> list[Comparison]:
    """Without prompt logprobs: a prefix at a time, asking for the next token's alternatives. They share a salt, so
    the cache keeps what the longest has computed."""
    spots = [(nth, index) for nth, output in enumerate(transcript) for index in range(len(output.token_ids))]
    if len(spots) > _EVEN_SPOTS:
        note(
            "Long outputs were re-scored at a sample of their positions, since prompt logprobs might kill this server."
        )
    spots = [spots[each] for each in _spread(len(spots), target)]
    params = NEUTRAL | {"max_tokens": 1, "logprobs": min(20, target.max_logprobs)}
    base, tokens = cold(Request("generate", [], params)).with_extra(return_token_ids=None), _tokens(transcript[-1])
    rows: list[list[list[float]]] = [[[] for _ in output.token_ids] for output in transcript]
    while spots:
        count = _SPOTS_AT_ONCE if target.has("prefix_cache") and any(map(any, rows)) else 1
        spots, batch = spots[:-count], spots[-count:]
        asked = [replace(base, prompt=tokens[: len(transcript[nth].prompt_ids) + index]) for nth, index in batch]
        for (nth, index), reply in zip(batch, server.send(asked), strict=True):
            if expect_ok(reply) and reply.only:
                rows[nth][index] = _at_a_spot(transcript[nth], index, reply.only)
    return [Comparison(output, None, each) for output, each in zip(transcript, rows, strict=True)]


def _spread(count: int, target: Target) -> list[int]:
    """Evenly, and densely over the last thirty-second."""
    if count <= _EVEN_SPOTS:
        return sorted({count // 2, count - 1})
    even = np.linspace(0, count - 1, _EVEN_SPOTS if target.has("prefix_cache") else _UNCACHED_SPOTS)
    last = np.linspace(count - count // 32, count - 1, _LAST_SPOTS if target.has("prefix_cache") else 4)
    return sorted({*map(int, even), *map(int, last)})


def _at_a_spot(output: Completion, index: int, again: Completion) -> list[float]:
    listed = again.positions[0].by_token if again.positions else None
    if not listed or len(listed) < 3:
        not_applicable("re-scoring takes prompt logprobs or three alternatives, and this server gives neither")
        return []
    # A token that the list lacks scores no more than the last of its best, which the sampled one may follow.
    ceiling = min(float(output.table.own.logprobs[index]), sorted(listed.values())[1])
    return list(_weighed(output, np.array([index]), np.array([listed.get(output.token_ids[index], ceiling)])).tolist())


def _weighed(output: Completion, indexes: Integers, again: Floats) -> Floats:
    """As `weighed_difference` does, and by position too."""
    first = output.table.own.logprobs[indexes]
    depth = np.clip(-np.maximum(first, again) / _PLAIN_DEPTH, 1.0, _MOST_DISCOUNT)
    return (first - again) / depth / _growth(len(output.prompt_ids) + indexes)
