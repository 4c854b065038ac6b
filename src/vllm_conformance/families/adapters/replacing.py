"""Replaces or removes an adapter of ours, in each of the ways that trainers do."""

import shutil
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from vllm_conformance.checks.cache_meter import CacheMeter
from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.endings import expect_ok
from vllm_conformance.checks.survival import expect_alive
from vllm_conformance.checks.updates import Updater
from vllm_conformance.contract.expect import expect, not_applicable
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.adapters.answers import BASE, Baselines
from vllm_conformance.families.adapters.engines import on_each_engine, on_one_engine
from vllm_conformance.families.adapters.loading import Served
from vllm_conformance.families.adapters.routes import on_each_route
from vllm_conformance.servers.pushed_folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from vllm_conformance.wire import adapters, control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request

OLD_CACHE = "answer to a prompt that the name's former adapter cached"


@dataclass(frozen=True)
class Way:
    how: str
    in_place: bool = False
    same_folder: bool = False
    same_name: bool = True


WAYS = [
    Way("load_inplace from a new folder", in_place=True),
    Way("load_inplace from the same folder, rewritten", in_place=True, same_folder=True),
    Way("an unload, and a load from a new folder"),
    Way("an unload, and a load from the same folder, rewritten", same_folder=True),
    Way("an unload, and a load of a new name from the same folder, rewritten", same_folder=True, same_name=False),
]


def unlike_pair(served: Served, baselines: Baselines) -> tuple[Request, Request] | None:
    for old, new in combinations(served.loaded, 2):
        if baselines.differ(served.policy_of(old), served.policy_of(new)):
            return old, new
    not_applicable("it takes two adapters to load whose answers differ clearly; add --adapter auto")
    return None


def expect_replaced(served: Served, baselines: Baselines, old: Request, new: Request, way: Way) -> None:
    server, name, meter = served.server, served.new_name(), CacheMeter(served.server)
    former, latter = served.policy_of(old), served.policy_of(new)
    if not (loaded := served.expect_loaded(former, name, _staged(served, former) if way.same_folder else None)):
        return
    # Nobody has used this name, so the request needs no salt to be cold.
    (request,) = on_one_engine(server, [old.with_extra(model=name)])
    cached = server.send_alone(request)
    if not (way.in_place or expect_ok(served.unload(name))):
        return
    request = request.with_extra(model=(name := name if way.same_name else served.new_name()))
    reloaded = served.load(latter, name, _staged(served, latter) if way.same_folder else None, way.in_place)
    if not expect_ok(reloaded):
        return
    where, history = f"after {way.how}", [loaded, cached, reloaded]
    salted = list(map(cold, on_each_engine(server, request)))
    if baselines.expect_own("answer after a reload", zip(salted, server.send(salted), strict=True), where, history):
        served.has_old_cache = True
        reply, hits = meter.send(request, "")
        served.has_old_cache = False
        where += f"; {hits:.0f} tokens came from the cache" if hits else ""
        subject = "answer after a reload" if hits == 0 else OLD_CACHE
        # A derived adapter changes every key and value, so a hit is wrong even where the answer hardly moves.
        is_derived = served.target.adapters[latter.adapter].seed is not None
        if baselines.expect_own(subject, [(request, reply)], where, history) and hits and is_derived:
            expect(reply, *history, where=where).that(
                OLD_CACHE, False, expected="one computed anew", observed="one from the old cache"
            )
    expect_ok(served.unload(name))  # Before its folder is written again, since the engine may read that at any step.


def _staged(served: Served, policy: Policy) -> str:
    """A copy of the adapter, always in the same folder. The user's own is never written to."""
    assert served.target.adapter_staging
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (copy := Path(served.target.adapter_staging, file)).unlink(missing_ok=True)  # The server may have it mapped.
        shutil.copyfile(Path(served.folder_of(policy), file), copy)
        copy.chmod(0o644)
    return served.target.adapter_staging


def expect_unharmed_by_refusals(served: Served, baselines: Baselines) -> None:
    """A server that takes a name in use without `load_inplace` is not at fault, if it then serves the new adapter."""
    request, other = served.loaded[0], served.policy_of(served.loaded[-1])
    name, nowhere = request.extra["model"], f"{served.target.adapter_staging}/missing"

    def expect_intact(load: Reply) -> bool:
        sent = [(request, served.server.send_alone(cold(request)))]
        return baselines.expect_own("answer after a second load", sent, f"the load got {load.answer}", [load])

    if not expect_intact(served.load(other, name)):
        return
    for each in (name, served.new_name()):
        load = served.load(served.policy_of(request), each, nowhere, in_place=each == name)
        if load.exchange.status == 200:
            expect(load).equal("answer to a load from a missing folder", observed=load.answer, expected="an error")
        elif each == name:
            expect_intact(load)
        else:
            _expect_refused(served, request.with_extra(model=each), load)


def expect_unloaded(served: Served, baselines: Baselines, requests: list[Request]) -> None:
    """`requests` are the case's, for generate."""
    server, name = served.server, served.loaded[0].extra["model"]
    (gone,) = [request for request in requests if request.extra.get("model") == name]
    before, unloaded, after = server.send_alone(adapters.LIST), served.unload(name), server.send_alone(adapters.LIST)
    if not expect_ok(unloaded):
        return
    for listing, wanted in [(before, True), (after, False)]:
        is_listed = name in adapters.listed_in(listing.document)
        expect(listing, unloaded, where="before the unload" if wanted else "after the unload").equal(
            "whether the adapter is listed", observed=is_listed, expected=wanted
        )
    for request in on_each_route(gone, served.target):
        _expect_refused(served, request, unloaded)
    others = [(request, server.send_alone(cold(request))) for request in requests if request is not gone]
    baselines.expect_own("answer after another adapter's unload", others, after=[unloaded])


def _expect_refused(served: Served, request: Request, after: Reply) -> None:
    reply = served.server.send_alone(cold(request))
    is_refused = 400 <= (reply.exchange.status or 0) < 500 or bool(reply.stream and reply.stream.errors)
    expect(reply, after).that(
        "answer for a name that is not loaded", is_refused, expected="HTTP 4xx", observed=reply.answer
    )


def expect_intact_after_a_base_reload(served: Served, baselines: Baselines) -> None:
    server = served.server
    if not (server.is_ours or Updater(server, served.target).take_custody()):  # It may have a trainer's weights.
        return
    (reload,) = server.begin(control.update("reload", server.custody.in_place_from)).land()
    if (reload.exchange.status == 200 or expect_alive(server, served.target, reload)) and expect_ok(reload):
        sent = [(request, server.send_alone(cold(request))) for request in served.requests]
        if not server.is_ours and baselines.contradict(sent[0][1], BASE):
            server.custody.astray = "after a reload from disk, the base model answers otherwise"
            raise ConformanceError(
                "The base model's answers changed after a reload. Either the server had other weights in memory than "
                "on disk, or the reload spoils them. A server that the run starts (--vllm) tells which."
            )
        baselines.expect_own("answer after a reload of the base weights", sent, after=[reload])
