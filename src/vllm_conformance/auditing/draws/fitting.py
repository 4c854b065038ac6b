"""Fits a sampler's settings to the tokens of some rollouts."""

import math
from collections.abc import Callable
from functools import cache
from itertools import combinations, product

import numpy as np

from vllm_conformance.auditing.draws.chances import Change, Flaws, Sampling, Table, changed
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.checks.track import Mask
from vllm_conformance.reference.explaining.settings_fit import LADDERS, best_settings
from vllm_conformance.reference.spectrum import Settings

_DRAWS_TO_SEARCH = 1_500
_DRAWS_TO_SETTLE = 12_000
_STRONG = 0.05
"""A fault that gives each draw less evidence than this needs all the draws."""
_TEMPERATURES_KEPT = 12
_PRICE = 4.0
"""In log likelihood, for each setting that is not as stated."""
_PRICE_A_DRAW = 0.001
"""For each after the first, and for an odd temperature. Among many draws, either would mend some slight error."""
_UNUSUAL = 2.0
_USUAL = {
    "top_k": (0, 1, 5, 10, 20, 40, 50, 64, 100, 200, 500, 1000),
    "top_p": (1.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99),
    "min_p": (0.0, 0.01, 0.02, 0.05, 0.1, 0.2),
}
"""What people set. Another value must fit better by `_UNUSUAL`."""
_GREEDY = 0.06
"""Noise makes greedy draws look like those of a temperature up to this."""
_CLOSE = 2.5
_OFF = Settings()[1:]

Cost = Callable[[Settings], float]
Steps = Callable[[Settings, Settings], list[Settings]]


def commonest(settings: Table, rollouts: Mask) -> Settings:
    kinds, counts = np.unique(settings[:, rollouts], axis=1, return_counts=True)
    temperature, top_k, top_p, min_p = (round(each, 6) for each in kinds[:, counts.argmax()].tolist())
    return Settings(temperature, int(top_k), top_p, min_p)


def total(window: Window, flaws: Flaws, settings: Table) -> float:
    """The log likelihood of all its draws."""
    return float(Sampling(window.drawn, flaws).log_chances(window.for_draws(settings)).sum())


def fitted(window: Window, rollouts: Mask, flaws: Flaws, base: Table, only_temperature: bool = False) -> Change:
    """What must change in `base` for these rollouts. A few draws find the region, and more of them the values."""
    own, asked = window.evidence_of(rollouts), commonest(base, rollouts)
    if not len(own.drawn):
        return {}
    few = _thinned(own, _DRAWS_TO_SEARCH)
    rough, steps = _cost(few, flaws, base, asked, _TEMPERATURES_KEPT), _temperatures if only_temperature else _around
    if only_temperature:
        starts = [min((asked._replace(temperature=each / 10) for each in (0.5, *range(1, 16), 20, 30)), key=rough)]
    else:
        starts = [first := best_settings(rough, asked if asked.temperature else Settings())]
        if len(_difference(first, asked)) > 1 and asked.temperature:
            starts = _along_the_ridge(first, asked, _priced(rough, few, asked))
    if rough(asked) - rough(starts[0]) > _STRONG * len(few.drawn):
        own = _thinned(own, _DRAWS_TO_SETTLE)
    exact = _priced(_cost(own, flaws, base, asked, 1), own, asked)
    found = _descend(min(starts, key=exact), asked, exact, steps)
    if not only_temperature and (found.temperature <= _GREEDY or found.top_k == 1) and asked.temperature > _GREEDY:
        found = asked._replace(top_k=1)
    return _difference(found, asked)


def as_good(window: Window, rollouts: Mask, flaws: Flaws, change: Change) -> list[Settings]:
    """Other settings, no less simple, that these rollouts' draws cannot rule out. The likeliest comes first."""
    asked, own = commonest(window.stated, rollouts), window.evidence_of(rollouts)
    found, own = asked._replace(**change), _thinned(own, _DRAWS_TO_SETTLE) if len(change) > 1 else own
    if found.top_k == 1 or not len(own.drawn):
        return []
    cost = _priced(_cost(own, flaws, window.stated, asked, 1), own, asked)
    others = {*_around(found, asked), *_filters(asked._replace(temperature=found.temperature), asked)}
    others.add(asked._replace(**fitted(own, rollouts, flaws, window.stated, only_temperature=True)))
    simple = sorted(each for each in others - {found} if len(_difference(each, asked)) <= len(change))
    return sorted((each for each in simple if cost(each) < cost(found) + _CLOSE), key=cost)


def _thinned(window: Window, most: int) -> Window:
    return window.with_draws(np.arange(len(window.drawn)) % math.ceil(len(window.drawn) / most) == 0)


def _difference(found: Settings, asked: Settings) -> Change:
    return {name: value for name, value, stated in zip(Settings._fields, found, asked, strict=True) if value != stated}


def _cost(window: Window, flaws: Flaws, base: Table, asked: Settings, remembered: int) -> Cost:
    sampling, settings = Sampling(window.drawn, flaws, remembered), window.for_draws(base)
    return cache(lambda tried: -float(sampling.log_chances(changed(settings, _difference(tried, asked))).sum()))


def _priced(cost: Cost, window: Window, asked: Settings) -> Cost:
    def priced(tried: Settings) -> float:
        change = _difference(tried, asked)
        unusual = sum(value not in _USUAL[name] for name, value in change.items() if name in _USUAL)
        # A stated filter is more often lost than changed.
        unusual += sum(
            stated != off != value != stated for value, stated, off in zip(tried[1:], asked[1:], _OFF, strict=True)
        )
        hundredths = round(change.get("temperature", 1) * 100)
        unusual += (hundredths % 10 > 0) + (hundredths % 5 > 0)
        further = _PRICE_A_DRAW * len(window.drawn) * (max(len(change) - 1, 0) + (hundredths % 5 > 0))
        return float((cost(tried) + further) / window.clumping + _PRICE * len(change) + _UNUSUAL * unusual)

    return priced


def _descend(found: Settings, asked: Settings, cost: Cost, steps: Steps) -> Settings:
    while cost(better := min(steps(found, asked), key=cost)) < cost(found):
        found = better
    return found


def _along_the_ridge(found: Settings, asked: Settings, cost: Cost) -> list[Settings]:
    """A narrower filter makes up for a higher temperature, so each round one nearby gets the filters that suit it."""
    nearby = {round(round(found.temperature, 1) + step, 1) for step in (-0.1, 0, 0.1, 0.2)} | {asked.temperature}
    starts = (found._replace(temperature=each) for each in sorted(nearby) if each > 0)
    return [found, *(_descend(each, asked, cost, _filters) for each in starts)]


def _around(found: Settings, asked: Settings) -> list[Settings]:
    return [*_filters(found, asked), *_temperatures(found, asked)]


def _temperatures(found: Settings, asked: Settings) -> list[Settings]:
    now = found.temperature
    near = {asked.temperature, round(now, 1), *(round(now + step, 2) for step in (-0.05, -0.01, 0, 0.01, 0.05))}
    return [found._replace(temperature=each) for each in sorted(near) if each > 0]


def _filters(found: Settings, asked: Settings) -> list[Settings]:
    """One step away. A filter that is not in play may take any usual value, and two that are may move together."""
    rungs, steps = {}, list[Change]()
    for name, ladder in LADDERS.items():
        value, stated = getattr(found, name), getattr(asked, name)
        if value in (stated, ladder[0]):
            steps += [{name: each} for each in (stated, *_USUAL[name])]
        else:
            at = min(range(len(ladder)), key=lambda each: abs(ladder[each] - value))
            rungs[name] = (stated, ladder[0], *ladder[max(at - 2, 1) : at + 3])
    for names in combinations(rungs, min(len(rungs), 2)):
        steps += [dict(zip(names, values, strict=True)) for values in product(*map(rungs.__getitem__, names))]
    return [found._replace(**each) for each in steps]
