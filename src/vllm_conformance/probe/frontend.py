"""What the program that answers HTTP rules out. `reach` has recognised it."""

from dataclasses import replace

from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.probe.reach import listed_workers
from vllm_conformance.wire import metrics
from vllm_conformance.wire.losses import got
from vllm_conformance.wire.server import Server

_ONE_WORKERS_METRICS = "a router's /metrics is that of any one worker; give a worker's own --url"
_BEHIND_A_ROUTER: dict[Feature, str] = {
    "dev_routes": "a router sends pause, sleep and reset to one worker, without their query; give a worker's own --url",
    "abort": "a router may send an abort to another worker than the request; give a worker's own --url",
    "metrics": _ONE_WORKERS_METRICS,
    "prefix_cache": _ONE_WORKERS_METRICS,
    "small_cache": _ONE_WORKERS_METRICS,
    "speculation": _ONE_WORKERS_METRICS,
}

_ONLY_GENERATE = "of Dynamo's routes, only generate follows vLLM's contract"
_ON_DYNAMO: dict[Feature, str] = {
    "streams": "Dynamo does not stream on generate",
    "chat": Irrelevant(_ONLY_GENERATE),
    "completions": Irrelevant(_ONLY_GENERATE),
    "tokenize": _ONLY_GENERATE,
    "responses": Irrelevant(_ONLY_GENERATE),
    "pooling": Irrelevant(_ONLY_GENERATE),
    "render": Irrelevant(_ONLY_GENERATE),
    "derender": Irrelevant(_ONLY_GENERATE),
    "abort": _ONLY_GENERATE,
    "dev_routes": _ONLY_GENERATE,
}


def probe_frontend(server: Server, target: Target) -> Target:
    # The Rust frontend does not say whether prefix caching is on, but by now the probes would have looked in the cache.
    if target.frontend == "rust" and server.counter(metrics.CACHE_QUERIES) == 0:
        target = target.lacking({"prefix_cache": Irrelevant("prefix caching is off")})
    if target.frontend == "dynamo":
        target = _without(target, _ON_DYNAMO)
    elif target.frontend == "router" or target.worker_urls:
        target = replace(_without(target, _BEHIND_A_ROUTER), frontend="router")
    return target.lacking({"workers": _no_workers(server, target)})


def _without(target: Target, reasons: dict[Feature, str]) -> Target:
    """These reasons replace earlier ones, whose advice would not help here."""
    others = {feature: reason for feature, reason in target.absent.items() if feature not in reasons}
    return replace(target, absent=others, abort_path=None).lacking(reasons)


def _no_workers(server: Server, target: Target) -> str | None:
    """Only workers that the user has named are contacted: they get the API key too."""
    if target.frontend != "router":
        return Irrelevant("the server is not a router (--variant router starts one)")
    workers, listed = target.worker_urls, listed_workers(server.connection) or []
    if len(set(workers)) < len(workers) or target.url in workers:
        raise ConformanceError("Give each --worker-url once, and not the router's own address.")
    for url in workers:
        answer = server.connection.ask(f"{url}/v1/models")
        cards = answer.json().get("data")
        names = [card.get("id") for card in cards if isinstance(card, dict)] if isinstance(cards, list) else []
        if target.served_name not in names:
            raise ConformanceError(f"The worker {url} does not serve {target.served_name}: {got('/v1/models', answer)}")
    # With data parallelism a worker is listed once for each rank, as URL@RANK.
    count = len({url.partition("@")[0] for url in listed})
    if len(workers) < max(count, 2):
        return f"it takes a --worker-url for each of the router's workers, and at least two; it lists {count}"
    if any(metrics.counter(server.connection.ask(f"{url}/metrics").text, metrics.RUNNING) is None for url in workers):
        return "a worker's /metrics shows no requests (--disable-log-stats)"
    return None
