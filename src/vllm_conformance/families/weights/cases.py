"""The steps of a training loop: rollouts, with updates between them or in their middle."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from hypothesis import strategies as st

from vllm_conformance.checks.likeness import on_replica, telling_requests, text_from
from vllm_conformance.checks.updates import safe_ways
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.updating import EMPTY, INCOMPLETE
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.prefixes import cacheable_length
from vllm_conformance.wire.control import PauseMode, Way
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.steps import Step, Steps

COMPARED_TOKENS = 16
"""Of a head or a tail."""

_SAMPLED_TOKENS = 16
_IN_FLIGHT = 3  # Of an MoE's greedy outputs only a majority counts.
_PROMPT_TOKENS = 12
_FEWEST_TOKENS = 24
_MODES: tuple[PauseMode, ...] = ("abort", "wait", "keep")

_Script = Callable[[Target, int], Iterator[Step]]
_Cases = Callable[[Target], st.SearchStrategy[Steps]]


def _drawn(script: _Script) -> _Cases:
    """What is drawn is where the prompts' text starts."""
    return lambda target: st.integers(0, len(target.text_ids)).map(lambda start: list(script(target, start)))


def _greedy(target: Target, prompt: list[int], max_tokens: int) -> Request:
    return Request("generate", prompt, GREEDY | scored(target, 5) | {"max_tokens": max_tokens})


def _lasting(target: Target, start: int, count: int, seconds: float) -> list[Request]:
    tokens = min(max(round(seconds / target.seconds_per_token), _FEWEST_TOKENS), target.context_length // 2)
    prompts = (text_from(target, start + nth * _PROMPT_TOKENS) for nth in range(max(count, target.updating.replicas)))
    return [on_replica(_greedy(target, prompt, tokens), nth, target) for nth, prompt in enumerate(prompts)]


def _cacheable(target: Target, start: int) -> list[Request]:
    request = _greedy(target, text_from(target, start, cacheable_length(target)), 4)
    return [on_replica(request, rank, target) for rank in range(target.updating.replicas)]


def _rollouts(target: Target, start: int, nth: int) -> Step:
    """The sampled one is for the reference. The salt leaves the cache to its own clause."""
    sampled = Request(
        "generate", text_from(target, start), NEUTRAL | scored(target, 0) | {"max_tokens": _SAMPLED_TOKENS}
    )
    requests = [*telling_requests(target, start), *[sampled] * target.has("sampling")]
    return Step.send(*(replace(each, cache_salt=str(nth)) for each in requests))


def _update(weights: str, way: Way | None = None, version: str | None = None) -> Steps:
    return [Step.pause("abort", clear_cache=True), Step.update(weights, way, version), Step.resume()]


def _colocated(weights: str, level: int = 2) -> Steps:
    return [Step.sleep(level), Step.wake_up("weights"), Step.update(weights), Step.wake_up("kv_cache")]


def _in_turn(target: Target) -> Iterator[str]:
    """No two in a row are the same."""
    return cycle([*target.checkpoints, ""])


def _visiting(target: Target, start: int, updates: Sequence[Steps]) -> Iterator[Step]:
    yield _rollouts(target, start, 0)
    for nth, update in enumerate(updates, 1):
        yield from (*update, _rollouts(target, start, nth))


def tour(way: Way) -> _Cases:
    """Through every checkpoint, then the first once more, since what an update leaves behind depends on the last."""

    def script(target: Target, start: int) -> Iterator[Step]:
        first, *others = target.checkpoints
        return _visiting(target, start, [_update(name, way) for name in (first, *(others or [""]), first, "")])

    return _drawn(script)


@_drawn
def there_and_back(target: Target, start: int) -> Iterator[Step]:
    return _visiting(target, start, [_update(name) for name in ([*target.checkpoints][-1], "")])


@_drawn
def one_reload(target: Target, start: int) -> Iterator[Step]:
    return _visiting(target, start, [_update(next(iter(target.checkpoints)), "reload")])


@_drawn
def colocated(target: Target, start: int) -> Iterator[Step]:
    """An ordinary update comes first: weights may be dropped only once the server has shown that it can load any."""
    first = next(iter(target.checkpoints))
    return _visiting(target, start, [_update(first), _colocated(""), _colocated(first)])


@_drawn
def across_pauses(target: Target, start: int) -> Iterator[Step]:
    """Each request is first sent short and undisturbed, which gives its head under the old weights."""
    requests = _lasting(target, start, _IN_FLIGHT, 0.3)
    pauses = [Step.pause("keep", clear_cache=True), Step.pause("keep"), Step.pause("wait", clear_cache=True)]
    for nth, (pause, weights) in enumerate(zip(pauses, _in_turn(target), strict=False)):
        salted = [replace(each, cache_salt=str(nth)) for each in requests]
        yield Step.send(*(each.with_params(max_tokens=COMPARED_TOKENS) for each in salted))
        yield from (Step.begin(*salted), pause, Step.update(weights), Step.resume(), Step.land())


@_drawn
def labelled(target: Target, start: int) -> Iterator[Step]:
    requests, names = _lasting(target, start, 1, 0.3), _in_turn(target)
    short = [each.with_params(max_tokens=2) for each in requests]
    ways: list[Way | None] = [*safe_ways(target)] or [None]
    for nth, way in enumerate(ways, 1):
        update = Step.update(next(names), way, f"step-{nth}")
        yield from (Step.begin(*requests), Step.pause("keep", clear_cache=True), update, Step.resume(), Step.land())
        yield Step.send(*short)


@_drawn
def cache_clearings(target: Target, start: int) -> Iterator[Step]:
    """A request is running at each pause, since it holds blocks that a reset must cope with. The last round keeps
    the cache."""
    send, names = Step.send(*_cacheable(target, start)), _in_turn(target)
    begin = Step.begin(*_lasting(target, start + 1, 1, 0.1))
    yield from (send, send)
    for mode in _MODES:
        yield from (begin, Step.pause(mode, clear_cache=True), Step.update(next(names)), Step.resume())
        yield from (Step.land(), send, send)
        yield from (begin, Step.pause(mode), Step.update(next(names)), Step.reset_cache(mode == "keep"), Step.resume())
        yield from (Step.land(), send, send)
    yield from (*_colocated(next(names), level=1), send, send)
    yield from (Step.pause("keep"), Step.update(next(names)), Step.resume(), send)


@_drawn
def routed(target: Target, start: int) -> Iterator[Step]:
    """Its prompts are sent twice each time, since cached blocks keep their routing."""
    long_enough = cacheable_length(target) if target.has("prefix_cache") else 4 * _PROMPT_TOKENS
    send = Step.send(on_replica(_greedy(target, text_from(target, start, long_enough), 1), 0, target))
    yield send
    for weights in (*islice(target.checkpoints, 2), ""):
        yield from (*_update(weights), send, send)


@_drawn
def bad_updates(target: Target, start: int) -> Iterator[Step]:
    """The likeliest to kill come last. A transfer of some tensors is no mistake, so only a reload gets those."""
    ways: list[Way | None] = [*reversed(safe_ways(target))] or [None]
    rounds = [*[(INCOMPLETE, way) for way in ways if way == "reload"], *[(EMPTY, way) for way in ways]]
    for folder, way in rounds:
        yield from (_rollouts(target, start, 0), *_update(folder, way), _rollouts(target, start, 1))
