"""Makes policies share a batch, a cached prompt or a slot, with evidence that they did."""

import random
import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from vllm_conformance.checks.cache_meter import CacheMeter
from vllm_conformance.checks.conditions import cold, send_warm
from vllm_conformance.contract.expect import expect, not_applicable, note
from vllm_conformance.families.adapters.answers import Baselines, expect_readable, name_of
from vllm_conformance.families.adapters.engines import adapter_slots, on_one_engine
from vllm_conformance.families.adapters.loading import Served
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

BASE_IN_A_BATCH = "base model's answer beside adapters"
DURING_A_LOAD = "answer that was under way during another adapter's load"

_ANCHOR_TOKENS = (48, 192, 768, 3072)
_BRIEF_TOKENS = 4
_NEW_TOKENS = 8
_MOST_SLOTS = 32


def expect_kept_apart_in_a_batch(served: Served, baselines: Baselines) -> None:
    """Each adapter in turn holds the batch open, while the base model and the next adapter join it."""
    base, *adapters = on_one_engine(served.server, served.requests)
    for anchor, partner in zip(adapters, [*adapters[1:], *adapters[:1]], strict=True):
        joining = [anchor, base] if anchor is partner else [partner, base, anchor]
        sent = _send_beside(served, anchor, joining)
        if not sent:
            not_applicable("no request joined a running one, as under --max-num-seqs 1")
        where = "send it while a request for an adapter is running"
        baselines.expect_own(BASE_IN_A_BATCH, [pair for pair in sent if "model" not in pair[0].extra], where)
        baselines.expect_own(
            "adapter's answer in a mixed batch", [pair for pair in sent if "model" in pair[0].extra], where
        )


def _send_beside(served: Served, anchor: Request, joining: Sequence[Request]) -> list[tuple[Request, Reply]]:
    """Nothing, unless the base model's requests began and ended while the anchor ran. A faster server needs a longer
    one. It is never cut short, since it would linger in the next batch."""
    server, room = served.server, served.target.context_length - len(anchor.prompt)
    server.send_alone(cold(joining[0]).with_params(max_tokens=1))  # The adapter takes its slot before the batch begins.
    # The brief ones leave early, so that the engine has to move the others within its batch.
    requests = [*(each.with_params(max_tokens=_BRIEF_TOKENS) for each in joining), *joining]
    for tokens in sorted({min(each, room) for each in _ANCHOR_TOKENS}):
        long = cold(anchor).with_params(max_tokens=tokens).streamed(usage=True)
        with server.begin([long]) as flight:
            replies = server.send(list(map(cold, requests))) if flight.await_tokens(0) else []
            (held,) = flight.land()
        sent = list(zip(requests, replies, strict=False))
        if not held.readable:
            return [(long, held)]
        outlasted = {request.extra.get("model") for request, reply in sent if not _ended_before(reply, held)}
        if replies and None not in outlasted:
            if outlasted and adapter_slots(server) == 1:
                note("Under --max-loras 1 two adapters never share a batch, so each met only the base model.")
            return [*sent, (long, held)]
    return []


def _ended_before(reply: Reply, other: Reply) -> bool:
    """By a margin, since replies may reach us in another order than they ended."""
    return reply.exchange.ended + reply.exchange.seconds / 4 < other.exchange.ended


def never_sent(served: Served) -> list[Request]:
    """The case's requests with new first tokens, so that no cache has them even without a salt."""
    start = random.SystemRandom().choices(served.target.text_ids, k=_NEW_TOKENS)
    return [replace(request, prompt=start + request.prompt[_NEW_TOKENS:]) for request in served.requests]


def expect_kept_apart_in_the_cache(served: Served, baselines: Baselines, requests: list[Request]) -> None:
    """The base model goes first without a salt, and then last with one."""
    requests = on_one_engine(served.server, requests)
    for order, salt in [(requests, ""), (requests[::-1], secrets.token_hex(8))]:
        order, meter = [replace(request, cache_salt=salt) for request in order], CacheMeter(served.server)
        firsts = [meter.send(request, salt) for request in order]
        repeats = [(request, reply) for request in order for reply in send_warm(served.server, [request], request)]
        if not repeats:  # A cache that serves nothing shows nothing about its key.
            continue
        earlier = [reply for reply, _ in firsts]
        where = "send the others first, one by one"
        held = [
            expect(
                reply, *earlier[:nth], where=where, cause=f"{name_of(served.policy_of(order[nth]))} shares a cache key"
            ).equal("tokens served from another policy's cache", observed=round(hits), expected=0)
            for nth, (reply, hits) in enumerate(firsts)
            if nth and hits is not None
        ]
        sent = [*zip(order, earlier, strict=True), *repeats]
        if not (all(held) and baselines.expect_own("answer to a prompt that another policy cached", sent, where)):
            return


def _filling_the_slots(served: Served, spare: int) -> list[Request]:
    """A request for each of as many names as the engine has slots, and `spare` more. The adapters take turns."""
    if (slots := adapter_slots(served.server)) is None or slots > _MOST_SLOTS:
        not_applicable(f"it takes a --max-loras of at most {_MOST_SLOTS}, and /metrics to show it")
        return []
    requests = served.loaded[: slots + spare]
    for like in islice(cycle(served.loaded), slots + spare - len(requests)):
        if not served.expect_loaded(served.policy_of(like), name := served.new_name()):
            return []
        requests.append(like.with_extra(model=name))
    return on_one_engine(served.server, requests)


def expect_kept_apart_in_the_slots(served: Served, baselines: Baselines) -> None:
    """No base request is among them."""
    if not (requests := _filling_the_slots(served, spare=1)):
        return
    # In this order, the one that is asked for is always the one that was used longest ago.
    in_turn = [served.server.send_alone(cold(request)) for request in requests]
    at_once = served.server.send(list(map(cold, requests)))
    sent = zip(requests * 2, in_turn + at_once, strict=True)
    baselines.expect_own("answer of an adapter that lost its slot", sent, f"with {len(requests)} adapters loaded")


def expect_undisturbed_by_a_load(served: Served) -> None:
    """Every slot has a running request, so the load has to push one of their adapters out."""
    server, room = served.server, served.target.context_length - len(served.loaded[0].prompt)
    server.send_alone(cold(served.loaded[0]).with_params(max_tokens=1))  # Only then does /metrics show the slots.
    if not (requests := _filling_the_slots(served, spare=0)):
        return
    for tokens in sorted({min(each, room) for each in _ANCHOR_TOKENS}):
        running = [cold(each).with_params(max_tokens=tokens).streamed(usage=True) for each in requests]
        with server.begin(running) as flight:
            all_run = all(flight.await_tokens(nth) for nth in range(len(running)))
            load = served.expect_loaded(served.policy_of(served.loaded[-1]), served.new_name()) if all_run else None
            # Their streams lag behind the engine, so much of each must be still to come.
            in_time = all(flight.tokens(nth) <= tokens // 2 for nth in range(len(running)))
            replies = flight.land()
        if all_run and not load:
            return
        if load and in_time:
            baselines = Baselines(served, [each.with_params(max_tokens=tokens) for each in served.requests])
            baselines.expect_own(DURING_A_LOAD, zip(running, replies, strict=True), after=[load])
            return
        if not all([expect_readable(served, *pair) for pair in zip(running, replies, strict=True)]):  # noqa: C419
            return
    not_applicable("no load ended while a request was running in each slot")
