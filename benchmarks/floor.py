"""A run against the floor: the time that the server itself needs for the run's requests.

usage: python benchmarks/floor.py --url URL [--profile deep] [--no-replay] [run's options]

The server must be in dev mode and otherwise idle. The reference pass is left out. The floor is the lesser of two times:

- The time for which the run had a request under way. That also counts our judging of one reply while another waits.
- The time in which a bare client gets the recorded requests answered again. It parses nothing, and a request waits only
  for those of its own sender that it waited for in the run, as a turn must. The senders of the parallel phase run side
  by side, at the best of several concurrencies. A turn finds less in the prefix cache here, since the output before it
  is sampled anew.
"""

import argparse
import asyncio
import itertools
import json
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from measuring import cold_run, reset_cache

from vllm_conformance.contract.clause import Phase
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.suites import all_clauses, all_traffic
from vllm_conformance.wire.address import base_url
from vllm_conformance.wire.exchange import Exchange, read_exchanges

CONCURRENCIES = (4, 16, 64)
TARGETS = {"quick": 1.25, "deep": 1.1}
PARALLEL = {clause.id for clause in (*all_clauses(), *all_traffic()) if clause.phase == Phase.PARALLEL}


async def send(url: str, exchange: Exchange, delay: float) -> None:
    """On a plain socket: with hundreds of requests, an HTTP library's own time would raise the floor."""
    await asyncio.sleep(delay)
    to = urlsplit(url + exchange.path if exchange.path.startswith("/") else exchange.path)
    body = json.dumps(exchange.request) if exchange.method == "POST" else ""
    headers = {"Host": to.netloc, "Connection": "close", "Content-Type": "application/json"} | exchange.headers
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value is not None)
    path = to._replace(scheme="", netloc="").geturl()
    reader, writer = await asyncio.open_connection(to.hostname, to.port or 80)
    with closing(writer), suppress(TimeoutError):  # Where the run hung up, so does this.
        writer.write(f"{exchange.method} {path} HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        async with asyncio.timeout(exchange.seconds if exchange.status is None else None):
            status = await reader.readline()
            if exchange.status == 200 and b" 200 " not in status:
                raise RuntimeError(f"Exchange {exchange.id} was answered with HTTP 200, and now with {status!r}.")
            while await reader.read(2**20):
                pass


async def send_in_order(url: str, exchanges: list[Exchange]) -> None:
    """A request waits for those that had ended when it began. Only a call that interrupts others keeps its delay."""
    running: list[tuple[Exchange, asyncio.Task[None]]] = []
    for exchange in exchanges:
        await asyncio.gather(*(task for each, task in running if each.ended <= exchange.started))
        running = [(each, task) for each, task in running if not task.done()]
        interrupts = running and exchange.sender.startswith("lifecycle.")
        delay = exchange.started - running[0][0].started if interrupts else 0.0
        running.append((exchange, asyncio.create_task(send(url, exchange, delay))))
    await asyncio.gather(*(task for _, task in running))


async def timed(url: str, senders: list[list[Exchange]], concurrency: int) -> float:
    lanes = asyncio.Semaphore(concurrency)

    async def in_a_lane(exchanges: list[Exchange]) -> None:
        async with lanes:
            await send_in_order(url, exchanges)

    started = time.monotonic()
    await asyncio.gather(*map(in_a_lane, senders))
    return time.monotonic() - started


def replayed_seconds(url: str, exchanges: list[Exchange]) -> float:
    senders: dict[str, list[Exchange]] = defaultdict(list)
    for exchange in exchanges:
        senders[exchange.sender].append(exchange)
    total = 0.0
    reset_cache(url)
    for parallel, names in itertools.groupby(senders, PARALLEL.__contains__):
        phase, best = [senders[name] for name in names], math.inf
        for concurrency in CONCURRENCIES if parallel else (1,):
            if parallel:
                reset_cache(url)
            best = min(best, asyncio.run(timed(url, phase, concurrency)))
        total += best
    return total


def busy_seconds(exchanges: Iterable[Exchange]) -> float:
    total = until = 0.0
    for exchange in exchanges:
        total += max(exchange.ended - max(exchange.started, until), 0)
        until = max(until, exchange.ended)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--url", required=True, type=base_url)
    parser.add_argument("--profile", choices=TARGETS, default="quick")
    parser.add_argument("--no-replay", action="store_true")
    given, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as out:
        cost = cold_run(given.url, [*options, "--profile", given.profile, "--reference", "off"], Path(out))
        sent = (replace(each, response="") for each in read_exchanges(RunFolder(Path(out)).exchanges))
        exchanges = sorted(sent, key=lambda each: each.started)
    print(f"Run:   {cost.seconds:.1f} s for {len(exchanges)} requests")
    print(f"Ours:  {cost.cpu_seconds:.1f} s of CPU, and {cost.peak_bytes / 1e6:.0f} MB")
    floor = busy_seconds(exchanges)
    print(f"Busy:  {floor:.1f} s with a request under way", flush=True)
    if not given.no_replay:
        floor = min(floor, bare := replayed_seconds(given.url, exchanges))
        print(f"Bare:  {bare:.1f} s")
    print(f"Ratio: {cost.seconds / floor:.2f} times the floor (target: {TARGETS[given.profile]})")


if __name__ == "__main__":
    main()
