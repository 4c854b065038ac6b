"""Sends a crowd with evidence that the engine ran it together, and holds each request to its own settings."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np

from vllm_conformance.contract.clause import Case
from vllm_conformance.contract.depth import AIMS
from vllm_conformance.contract.expect import expect, left_unjudged, note
from vllm_conformance.contract.target import Target
from vllm_conformance.families.rollout.groups import NEVER_BY_CHANCE, log_chances
from vllm_conformance.wire import metrics
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.server import Server

_POLL_SECONDS = 0.1
_STRETCHES = (1, 4, 16)


def send_together(server: Server, target: Target, case: Case) -> list[Reply]:
    """A fast engine ends the first requests before the last arrive. So the crowd is sent again with longer outputs,
    until `/metrics` shows that they all ran together, or that the rest had to wait."""
    depth, peak, held = target.depth, 0, 0
    replies: list[Reply] = []
    due = min(len(case), depth.admitted, max(depth.room // target.block_size, 1))
    for stretch in _STRETCHES:
        requests = [each.with_params(max_tokens=stretch * each.params["max_tokens"]) for each in case]
        longest = max(len(each.prompt) + each.params["max_tokens"] for each in requests)
        if replies and longest > min(target.context_length, depth.room // due):
            break
        with _watching(server.connection) as loads:
            replies = server.send(requests)
        earlier, peak = peak, max(peak, *(running for running, _ in loads))
        # With the others waiting it is full, whatever it was thought to admit.
        held = max(held, *(running and running + waiting for running, waiting in loads))
        if peak >= due or (peak <= earlier and 4 * held >= due) or not target.has("metrics"):
            break
    if target.has("metrics"):
        if 4 * held < due:
            left_unjudged("the engine's batch")
        _say_how_many(peak, due, len(case), target)
    return replies


def _say_how_many(peak: int, due: int, sent: int, target: Target) -> None:
    if peak < AIMS.crowd:
        limit = f"it admits {target.depth.admitted}" if target.depth.admitted <= peak else None
        limit = limit or ("time or the KV cache allowed no more" if peak >= due else "/metrics showed no more")
        note(f"Of {sent} requests in flight, the engine ran {peak} at once, not {AIMS.crowd}: {limit}.")


@contextmanager
def _watching(connection: Connection) -> Iterator[list[tuple[int, int]]]:
    """Yields a list that fills with how many requests the engine is running, and how many wait."""
    seen, done = [(0, 0)], threading.Event()

    def watch() -> None:
        with closing(Connection(connection.url, connection.key.value)) as own:
            while not done.wait(_POLL_SECONDS):
                shown = own.ask("/metrics").text
                running, waiting = (metrics.counter(shown, name) for name in (metrics.RUNNING, metrics.WAITING))
                seen.append((int(running or 0), int(waiting or 0)))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield seen
        finally:
            done.set()
        watcher.result()


def has_the_models_scores(output: Completion, target: Target) -> bool:
    return bool(output.table) and (output.params["temperature"] in (0, 1) or not target.mode.processed)


def expect_own_settings(output: Completion, target: Target) -> None:
    params, table, check = output.params, output.table, expect(output)
    if forced := output.request.favoured_ids:
        check.equal("tokens of a forced request", observed=sorted(set(output.token_ids)), expected=forced)
        return
    better = (table.alternatives.logprobs > table.own.logprobs[:, None] + target.tolerance.slack).sum(axis=1)
    if best := params["top_k"] if params["temperature"] else 1:
        observed = f"one with {better.max()} or more better ones at position {np.argmax(better)}"
        check.that(
            "tokens under its own settings", better.max() < best, expected=f"of the best {best}", observed=observed
        )
    elif table.counts.min() > 1 and -_log_chance_of_the_best(output, target) > NEVER_BY_CHANCE:
        check.that("tokens under its own settings", better.any(), expected="samples", observed="always the best")


def _log_chance_of_the_best(output: Completion, target: Target) -> float:
    """Of drawing a best token every time. Where two tie for that place, the draw is not counted."""
    table = output.table
    tied = (table.alternatives.logprobs >= table.best[:, None] - target.tolerance.slack).sum(axis=1) > 1
    return float(log_chances(output, target)[~tied].sum())
