"""A quick run against the floor: the time that the server itself needs for the run's requests.

usage: python benchmarks/floor.py --url URL [run's options]

The server must be in dev mode and otherwise idle: its prefix cache is reset before the run and before each floor.
A bare client then sends the recorded requests again. It parses nothing, keeps each sender's own order, and runs the
senders of the parallel phase side by side at several concurrencies. The best time is the floor. The reference pass is
left out.
"""

import asyncio
import itertools
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx

from vllm_conformance.contract.clause import Phase
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.suites import all_clauses, all_traffic
from vllm_conformance.wire.address import base_url
from vllm_conformance.wire.exchange import Exchange, read_exchanges

CONCURRENCIES = (4, 16, 64)
TARGET = 1.25
PARALLEL = {clause.id for clause in (*all_clauses(), *all_traffic()) if clause.phase == Phase.PARALLEL}


async def send(client: httpx.AsyncClient, exchange: Exchange, delay: float) -> None:
    await asyncio.sleep(delay)
    body = exchange.request if exchange.method == "POST" else None
    headers = {name: value for name, value in exchange.headers.items() if value is not None}
    with suppress(TimeoutError):  # Where the run hung up, so does this.
        async with asyncio.timeout(exchange.seconds if exchange.status is None else None):
            await client.request(exchange.method, exchange.path, json=body, headers=headers)


async def send_in_order(client: httpx.AsyncClient, exchanges: list[Exchange]) -> None:
    """A request waits for those that had ended when it began. Only a call that interrupts others keeps its delay."""
    running: list[tuple[Exchange, asyncio.Task[None]]] = []
    for exchange in exchanges:
        await asyncio.gather(*(task for each, task in running if each.started + each.seconds <= exchange.started))
        running = [(each, task) for each, task in running if not task.done()]
        interrupts = running and exchange.sender.startswith("lifecycle.")
        delay = exchange.started - running[0][0].started if interrupts else 0.0
        running.append((exchange, asyncio.create_task(send(client, exchange, delay))))
    await asyncio.gather(*(task for _, task in running))


async def floor(url: str, senders: dict[str, list[Exchange]], concurrency: int) -> float:
    lanes = asyncio.Semaphore(concurrency)

    async def in_a_lane(exchanges: list[Exchange]) -> None:
        async with lanes:
            await send_in_order(client, exchanges)

    limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits) as client:
        started = time.monotonic()
        for parallel, names in itertools.groupby(senders, PARALLEL.__contains__):
            if parallel:
                await asyncio.gather(*(in_a_lane(senders[name]) for name in names))
            else:
                await send_in_order(client, [exchange for name in names for exchange in senders[name]])
        return time.monotonic() - started


def reset_cache(url: str) -> None:
    httpx.post(f"{url}/reset_prefix_cache", trust_env=False).raise_for_status()


def main(url: str, options: list[str]) -> None:
    senders: dict[str, list[Exchange]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        reset_cache(url)
        started = time.monotonic()
        words = ["run", "--url", url, *options, "--reference", "off", "--out", scratch]
        status = subprocess.call([sys.executable, "-m", "vllm_conformance", *words], stdout=subprocess.DEVNULL)
        seconds = time.monotonic() - started
        if status:
            sys.exit(f"The run ended with status {status}, so its time says nothing.")
        for exchange in sorted(read_exchanges(RunFolder(Path(scratch)).exchanges), key=lambda each: each.started):
            senders[exchange.sender].append(exchange)
    print(f"Run:   {seconds:.1f} s for {sum(map(len, senders.values()))} requests", flush=True)
    floors = []
    for concurrency in CONCURRENCIES:
        reset_cache(url)
        floors.append(asyncio.run(floor(url, senders, concurrency)))
        print(f"Bare:  {floors[-1]:.1f} s with {concurrency} senders at a time", flush=True)
    print(f"Ratio: {seconds / min(floors):.2f} times the floor (target: {TARGET})")


if __name__ == "__main__":
    if sys.argv[1:2] != ["--url"] or len(sys.argv) < 3:
        sys.exit(__doc__)
    main(base_url(sys.argv[2]), sys.argv[3:])
