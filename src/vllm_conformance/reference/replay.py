"""Rollout routing replay: forces the server's experts in the forward pass, as a trainer does."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.jobs import NEAR_TIE, RouterCheck
from vllm_conformance.wire.routing import Routing


class Replay:
    """One batch's forced routing, and how far each forced expert was from the router's own choice."""

    def __init__(self, routings: Sequence[Routing], renormalise: bool) -> None:
        self._rows = [len(routing) for routing in routings]
        self._renormalise = renormalise
        # Padded rows repeat the last one, so that they too hold distinct experts.
        padded = [torch.from_numpy(each)[torch.arange(max(self._rows)).clamp(max=len(each) - 1)] for each in routings]
        self._forced = torch.cat(padded)
        self._shortfalls: dict[int, list[Tensor]] = defaultdict(list)
        """Of each layer, chunk by chunk. A batch of several sequences is one chunk."""

    def route(self, layer: int, router: Any, inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """A forward hook. Releases of transformers order a router's three results differently, so go by shape."""
        logits = max(output, key=lambda each: each.shape[-1]).float()
        done = sum(map(len, self._shortfalls[layer]))
        forced = self._forced[done : done + len(logits), layer].to(logits.device)
        picked = logits.gather(1, forced)
        kth_best = logits.topk(forced.shape[1]).values[:, -1:]
        self._shortfalls[layer].append(((kth_best - picked) / logits.std(dim=1, keepdim=True)).cpu())
        weights = picked.softmax(1) if self._renormalise else logits.softmax(1).gather(1, forced)
        return tuple(
            each if each.shape != forced.shape else (weights if each.is_floating_point() else forced).to(each.dtype)
            for each in output
        )

    @property
    def layers(self) -> list[int]:
        return sorted(self._shortfalls)

    def shortfalls(self, index: int) -> Tensor:
        """For one sequence of the batch, by row, MoE layer and slot."""
        first = index * max(self._rows)
        whole = (torch.cat(self._shortfalls[layer]) for layer in self.layers)
        return torch.stack([each[first : first + self._rows[index]] for each in whole], 1)


def router_check(layers: list[int], shortfalls: Tensor, replicas: Sequence[Tensor] = ()) -> RouterCheck:
    """`replicas` are the same shortfalls under rounding noise. What they move is not held against the server."""
    overlap = (shortfalls <= 0).float().mean((0, 2))
    if replicas:
        shortfalls = shortfalls - (torch.stack(list(replicas)) - shortfalls).abs().amax((0, 3))[..., None]
    unfair = shortfalls > NEAR_TIE
    row, layer = divmod(int(shortfalls.amax(2).argmax()), len(layers))
    return RouterCheck(
        layers=layers,
        overlap_by_layer=overlap.tolist(),
        unfair_by_layer=unfair.sum((0, 2)).tolist(),
        unfair_by_row=unfair.sum((1, 2)).tolist(),
        worst=(row, layers[layer], float(shortfalls.max())),
    )


@contextmanager
def replaying(model: Any, routings: Sequence[Routing]) -> Iterator[Replay]:
    # Granite always takes the softmax over its chosen experts; Qwen3 says in its config whether it does.
    replay = Replay(routings, renormalise=getattr(model.config, "norm_topk_prob", True))
    with _hooking_routers(model, replay.route):
        yield replay


@contextmanager
def watching_routers(model: Any) -> Iterator[dict[int, list[Tensor]]]:
    """Gathers the experts that each layer picks, chunk by chunk."""
    picks: dict[int, list[Tensor]] = defaultdict(list)

    def watch(layer: int, router: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        picks[layer].append(next(each for each in output if not each.is_floating_point()).cpu())

    with _hooking_routers(model, watch):
        yield picks


@contextmanager
def _hooking_routers(model: Any, hook: Callable[..., object]) -> Iterator[None]:
    routers = {name: module for name, module in model.named_modules() if type(module).__name__.endswith("TopKRouter")}
    if not routers:
        raise ConformanceError("This release of transformers has no router module to replay routing in; upgrade it.")
    with ExitStack() as hooks:
        for name, router in routers.items():
            layer = int(re.findall(r"layers\.(\d+)\.", name)[0])
            hooks.enter_context(router.register_forward_hook(partial(hook, layer)))
        yield
