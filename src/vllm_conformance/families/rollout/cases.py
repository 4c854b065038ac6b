"""One case for each clause, made from the run's seed. Each takes minutes, so none is drawn again or shrunk."""

import random
from collections.abc import Callable
from functools import wraps
from itertools import pairwise
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.clause import Case, Cases
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.prefixes import greedy_probe
from vllm_conformance.wire.request import NEUTRAL, Request

OPENING = 16
_MEMBER_TOKENS, _CROWD_TOKENS, _TURN_TOKENS, _ANSWER_TOKENS = 24, 24, 16, 16
_CHAT_GROUP = 16


def _one_case(make: Callable[[Target, random.Random], Case]) -> Cases:
    @wraps(make)
    def cases(target: Target) -> st.SearchStrategy[Case]:
        return st.just(make(target, random.Random(f"{target.seed}/{make.__name__}")))

    return cases


def reach(target: Target) -> int:
    return min(target.depth.context, target.context_length)


def _text(target: Target, draws: random.Random, length: int) -> list[int]:
    """Pieces of prose in a random order, so that no two blocks are alike."""
    ids: list[int] = []
    while len(ids) < length:
        start = draws.randrange(len(target.text_ids))
        ids += target.text_ids[start : start + draws.randint(4, 16)]
    return ids[:length]


def _sampled(target: Target, max_tokens: int | None) -> dict[str, Any]:
    """As trainers ask. Logits mean something only beside those of other tokens."""
    return NEUTRAL | scored(target, 5 if target.shifts_scores else 0) | {"max_tokens": max_tokens}


def _streamed(request: Request, target: Target) -> Request:
    return request.streamed(usage=True) if target.has("streams") else request


@_one_case
def long_outputs(target: Target, draws: random.Random) -> Case:
    """One from the start of the context, and two that end at its far end: a stream, and a chat."""
    end = reach(target)
    length = min(target.depth.output, end - OPENING)
    capped = (target.output_cap or length) < length
    unlimited = end == target.context_length and not capped
    first = Request("generate", _text(target, draws, OPENING)).with_params(**_sampled(target, length))
    late = _sampled(target, None if unlimited else length)
    batch = [first, _streamed(Request("generate", _text(target, draws, end - length)).with_params(**late), target)]
    if target.chat_frame and not capped:
        frame = len(target.chat_frame.ids_before) + len(target.chat_frame.ids_after)
        chat = target.saying("chat", draws.choices(target.words, k=max(end - length - frame, 4)))
        batch.append(chat.with_params(**_sampled(target, None if unlimited else end - len(chat.prompt))))
    return batch


@_one_case
def groups(target: Target, draws: random.Random) -> Case:
    """One of separate requests, and one of `n` choices on each route. Its members share a KV block if that is cheap."""
    params, length = _sampled(target, _MEMBER_TOKENS), min(target.block_size + 4, reach(target) // 32)
    size = min(target.depth.group, target.largest_n)
    batch = [Request("generate", _text(target, draws, length), params | {"n": size})] if size > 1 else []
    batch += target.depth.group * [Request("generate", _text(target, draws, length), params)]
    if size > 1 and target.has("chat"):
        chat = target.saying("chat", draws.choices(target.words, k=4))
        batch.append(chat.with_params(**params, n=min(size, _CHAT_GROUP)))
    return batch


@_one_case
def seeded_groups(target: Target, draws: random.Random) -> Case:
    """Rounding can move a trained model far at the start of a context, so prompts have one token only where a split
    prefill would kill the engine."""
    params, seed = _sampled(target, _MEMBER_TOKENS), draws.getrandbits(40)
    size, (one, other) = min(target.depth.group, target.largest_n), draws.sample(target.words, 2)
    opening = _text(target, draws, OPENING // 2) if target.has("split_seeded_prompts") else []
    batch = [Request("generate", [*opening, one.id], params | {"n": size, "seed": seed})] if size > 1 else []
    seeds = range(seed + size, seed + size + target.depth.group)
    return batch + [Request("generate", [*opening, other.id], params | {"seed": each}) for each in seeds]


@_one_case
def crowd(target: Target, draws: random.Random) -> Case:
    """No two have one prompt, and neighbours at any distance are likely to differ in length and settings."""
    prompts: dict[tuple[int, ...], None] = {}
    while len(prompts) < target.depth.crowd:
        prompts[(*_text(target, draws, draws.randint(2, 6)), draws.choice(target.text_ids))] = None
    batch = []
    for prompt in prompts:
        kinds: list[dict[str, Any]] = [{}, {}, GREEDY, {"temperature": 2.0, "top_k": 2}]
        # One word repeated can magnify rounding to several nats, so a forced output has no logprobs.
        kinds += [] if target.masks_alone else [target.confining([draws.choice(target.text_ids)]) | {"logprobs": None}]
        params = _sampled(target, _CROWD_TOKENS + draws.randrange(8)) | scored(target, 3) | draws.choice(kinds)
        request = Request("generate", list(prompt)).with_params(**params)
        batch.append(_streamed(request, target) if draws.random() < 1 / 8 else request)
    return batch


@_one_case
def turns(target: Target, draws: random.Random) -> Case:
    """Each prompt is only what its turn adds. They differ in length, so that some blocks fill during an output."""
    end = reach(target)
    count = min(target.depth.turns, end // _TURN_TOKENS)
    output = min(_TURN_TOKENS, end // count // 2)
    added = end - count * output
    cuts = [0, *sorted(draws.sample(range(1, added), count - 1)), added]
    return [Request("generate", _text(target, draws, b - a), _sampled(target, output)) for a, b in pairwise(cuts)]


@_one_case
def alike_prompts(target: Target, draws: random.Random) -> Case:
    """A long prompt, then copies that differ in its last cached token, or in its last, middle or first eighth."""
    cached = max((reach(target) - _ANSWER_TOKENS - 2) // target.block_size, 1) * target.block_size
    prompt, eighth = _text(target, draws, cached + 2), cached // 8

    def differing(start: int, length: int) -> list[int]:
        other = next(word.id for word in target.words if word.id != prompt[start])
        return [*prompt[:start], other, *_text(target, draws, length - 1), *prompt[start + length :]]

    copies = [differing(cached - 1, 1), *(differing(start, eighth) for start in (cached - eighth, cached // 2, 0))]
    return [greedy_probe(target, each, _ANSWER_TOKENS) for each in (prompt, *copies)]
