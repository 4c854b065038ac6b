"""Finds the temperature and the filters under which a cost is least."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, product

import numpy as np

from vllm_conformance.reference.spectrum import Settings

_TOP_K = (*range(1, 11), 12, 15, 16, 20, 25, 30, 32, 40, 50, 60, 64, 80, 100, 128, 200, 256, 500, 1000, 2000, 5000)
_TOP_P = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.93, 0.95, 0.97, 0.98, 0.99)
_MIN_P = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
_TEMPERATURES = (0.05, *(np.arange(1, 16) / 10).tolist(), 1.75, 2.0, 2.5, 3.0)
LADDERS: dict[str, tuple[float, ...]] = {"top_k": (0, *_TOP_K), "top_p": (1.0, *_TOP_P), "min_p": (0.0, *_MIN_P)}
_PRICE = 8.0
"""In log likelihood, for each setting that is not as asked. The simplest account wins."""
_MOST_STEPS = 8


def best_settings(cost: Callable[[Settings], float], asked: Settings) -> Settings:
    """`cost` is minus a log likelihood. A filter and a lower temperature look alike, so it tries each filter with the
    temperature that suits it."""

    @cache
    def priced(settings: Settings) -> float:
        changed = sum(found != stated for found, stated in zip(settings, asked, strict=True))
        unround = round(settings.temperature * 20, 6) % 1 != 0 and settings.temperature != asked.temperature
        return cost(settings) + _PRICE * (changed + unround / 2)

    def tempered(settings: Settings, anywhere: bool = False) -> Settings:
        for step in ((0.0,) if anywhere else ()) + (0.05, 0.01):
            near = [round(settings.temperature + step * nth, 2) for nth in range(-2, 3)] if step else _TEMPERATURES
            tried = (settings._replace(temperature=each) for each in (asked.temperature, *near) if each > 0)
            settings = min([settings, *tried], key=priced)
        return settings

    def neighbours(settings: Settings) -> Iterator[Settings]:
        for name, ladder in LADDERS.items():
            best = min((settings._replace(**{name: value}) for value in ladder), key=priced)  # type: ignore[arg-type]
            yield tempered(best)
        # One filter can stand in for another, so that neither improves alone.
        for pair in combinations(LADDERS, 2) if settings != asked else ():
            rungs = product(*(_near(LADDERS[name], getattr(settings, name)) for name in pair))
            yield min((settings._replace(**dict(zip(pair, each, strict=True))) for each in rungs), key=priced)  # type: ignore[arg-type]

    def descend(settings: Settings) -> Settings:
        for _ in range(_MOST_STEPS):
            if priced(better := min(neighbours(settings), key=priced)) >= priced(settings):
                break
            settings = better
        return settings

    warm = tempered(asked, anywhere=True)
    # A filter passes for a lower temperature, so the true one may lie a little above the one that fits alone.
    starts = {asked, warm, *([warm._replace(temperature=round(warm.temperature + 0.05, 1))] if warm != asked else [])}
    return min(map(descend, sorted(starts)), key=priced)


def is_promising(cost: Callable[[Settings], float], asked: Settings) -> bool:
    """Whether any small step from what was asked fits better, which is far quicker to tell."""
    warmer = (asked._replace(temperature=asked.temperature * factor) for factor in (0.98, 1.02))
    narrower = asked._replace(top_p=asked.top_p * 0.98), asked._replace(top_k=(asked.top_k or 400) * 3 // 4 or 1)
    return min(map(cost, {*warmer, *narrower, asked.unfiltered})) < cost(asked) - _PRICE


def _near(ladder: tuple[float, ...], value: float) -> list[float]:
    """The rung that turns the filter off, and those around the value."""
    at = min(range(len(ladder)), key=lambda each: abs(ladder[each] - value))
    return [ladder[0], *ladder[max(at - 2, 1) : at + 3]]
