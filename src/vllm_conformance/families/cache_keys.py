"""`isolation.`: prompts that a prefix cache must tell apart, and how many of their tokens it served.

A prompt may get no more tokens from the cache than it shares with an earlier prompt of the same salt. Each near miss
shows a cache key that leaves something out:
- Another id at the very end, with the same low bits: later blocks, or an id's high bits.
- Another id at the start or the end of the first block: a part of a block.
- Two neighbours swapped: the order.
- The same second block after another first one: the blocks before.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from vllm_conformance.checks.agreement import expect_same_answers
from vllm_conformance.checks.cache_meter import CacheMeter
from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.template import shared_length
from vllm_conformance.contract.expect import expect, not_applicable
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.prefixes import cacheable_length, greedy_probe
from vllm_conformance.strategies.tokens import highest_id, long_text, words
from vllm_conformance.wire import rendering
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_LENGTH, _NIGHTLY_LENGTH = 384, 4096
_ROOM = 16
_BUSY = "other requests hide whose cache hits /metrics counts; --enable-prompt-tokens-details would show them"


@st.composite
def near_misses(draw: st.DrawFn, target: Target) -> list[Request]:
    """A prompt of some blocks, then others that differ from it by little. Each ends one token after a block."""
    room = target.context_length - _ROOM
    block = min(target.block_size, room)
    wanted = draw(st.integers(_LENGTH, _NIGHTLY_LENGTH if target.nightly else _LENGTH))
    length = min(max(wanted, 2 * block), room) // block * block
    base = draw(long_text(target, length + 1))

    def changed(place: int) -> list[int]:
        return [*base[:place], _another_id(base[place], target), *base[place + 1 :]]

    middle = draw(st.integers(block // 2, block - 1)) - 1
    middle = next((index for index in range(middle, 0, -1) if base[index] != base[index - 1]), 1)
    swapped = [*base[: middle - 1], base[middle], base[middle - 1], *base[middle + 1 :]]
    prompts = [
        base,
        changed(length - 1),
        *(each[: block + 1] for each in (changed(0), changed(block - 1), swapped)),
        # Its first block is cached by now, and its second only after another first.
        changed(0)[: 2 * block + 1],
    ]
    return [Request("generate", prompt, GREEDY | {"max_tokens": 1}) for prompt in prompts]


def _another_id(token_id: int, target: Target) -> int:
    """With the same low bits, which a key of too few bits would confuse."""
    last = min(target.model.tokenizer_size - 1, highest_id(target)) if target.model else highest_id(target)
    return next(other for bit in range(last.bit_length(), -1, -1) if (other := token_id ^ 1 << bit) <= last)


@st.composite
def one_prompt_a_route(draw: st.DrawFn, target: Target) -> list[Request]:
    frame, length = target.chat_frame, cacheable_length(target)
    said = draw(words(target, 2))
    said += target.filler[: max(length - len(said) - len(frame.ids_before if frame else ()), 0)]
    params = GREEDY | {"max_tokens": 1}
    batch = [target.of_length("generate", length).with_params(**params)]
    if target.has("completions"):
        batch.append(replace(batch[0], route="completions"))
    if target.has("chat"):
        batch.append(chat := target.saying("chat", said).with_params(**params))
        batch += [rendering.to_responses(chat, rendering.RESPONSES)] * target.has("responses")
    return batch


def expect_only_shared_prefixes_hit(server: Server, target: Target, case: Sequence[Request]) -> bool:
    """Returns whether the hits could be counted. A cache that serves nothing shows nothing about its key."""
    if not target.has("prefix_cache"):
        return False
    meter, salt = CacheMeter(server), secrets.token_hex(8)
    sent = [meter.send(request, salt) for request in case]
    if any(hits is None for _, hits in sent):
        return False
    served = any(hits for _, hits in sent) or meter.repeat_until_served(case[0], salt)[1]
    for nth, (reply, hits) in enumerate(sent[1:], start=1) if served else ():
        shared = max(shared_length(case[nth].prompt, earlier.prompt) for earlier in case[:nth])
        earlier = [each for each, _ in sent[:nth]]
        expect(reply, *earlier, where="send the others first, one by one, with the same new salt").at_most(
            "tokens served from the cache", observed=round(hits or 0), limit=shared
        )
    return served is not None


def expect_answers_as_if_cold(server: Server, target: Target, case: Sequence[Request]) -> None:
    """For a server whose cache hits cannot be counted. One wrong token in the cache would be lost in the noise, so
    half a block or a whole one differs here. It misses a key that leaves out only a few tokens."""
    if not target.has("alternatives"):
        not_applicable(target.absent["alternatives"])
        return
    base = case[0].prompt
    length = len(base) - 1
    block = min(target.block_size, length)

    def changed(start: int, end: int, size: int) -> list[int]:
        return [
            _another_id(each, target) if start <= index < end else each for index, each in enumerate(base[: size + 1])
        ]

    halves = changed(0, block // 2, block), changed(block // 2, block, block)
    prompts = [
        base,
        changed(length - block, length, length),
        *halves,
        changed(0, block, block),
        changed(0, block, 2 * block),
    ]
    probes, salt = [greedy_probe(target, prompt, 6) for prompt in prompts], secrets.token_hex(8)
    warm = [server.send_alone(replace(probe, cache_salt=salt)) for probe in probes]
    fresh = server.send([cold(probe) for probe in probes[1:]])
    expect_same_answers("after a like prompt", list(zip(fresh, warm[1:], strict=True)), target)


def expect_salts_kept_apart(server: Server, case: Sequence[Request]) -> None:
    """The two salts differ only at the end. The first is repeated until it shows that there is a block to serve."""
    meter = CacheMeter(server)
    for request in case:
        salt = secrets.token_hex(24)
        first, _ = meter.send(request, salt + "a")
        _, served = meter.repeat_until_served(request, salt + "a")
        other, hits = meter.send(request, salt + "b")
        if hits and other.cached_tokens is None:  # `/metrics` may have counted the last repeat late.
            other, hits = meter.send(request, salt + "c")
        if hits is None or (served is None and not hits):
            not_applicable(_BUSY if other.exchange.status == 200 else f"the server answers {other.answer}")
        elif hits or served:
            expect(other, first, where="send the other first, and both with new salts").equal(
                "tokens served from the cache under another salt", observed=round(hits), expected=0
            )
