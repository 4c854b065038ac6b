"""Fits a sampler's settings to the tokens of some rollouts."""

from collections.abc import Callable
from functools import cache

import numpy as np

from vllm_conformance.auditing.draws.chances import Change, Flaws, Sampling, Table, changed
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.checks.track import Mask
from vllm_conformance.reference.explaining.settings_fit import _LADDERS, best_settings
from vllm_conformance.reference.spectrum import Settings

_DRAWS_TO_SEARCH = 2_000
_TEMPERATURES_KEPT = 12
_PRICE = 4.0
"""In log likelihood, for each setting that is not as stated."""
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

Cost = Callable[[Settings], float]


def commonest(settings: Table, rollouts: Mask) -> Settings:
    kinds, counts = np.unique(settings[:, rollouts], axis=1, return_counts=True)
    temperature, top_k, top_p, min_p = (round(each, 6) for each in kinds[:, counts.argmax()].tolist())
    return Settings(temperature, int(top_k), top_p, min_p)


def total(window: Window, flaws: Flaws, settings: Table) -> float:
    """The log likelihood of all its draws."""
    return float(Sampling(window.drawn, flaws).log_chances(window.for_draws(settings)).sum())


def fitted(window: Window, rollouts: Mask, flaws: Flaws, base: Table, only_temperature: bool = False) -> Change:
    """What must change in `base` for these rollouts. A few draws find the region, and all of them the values."""
    own, asked = window.evidence_of(rollouts), commonest(base, rollouts)
    if not len(own.drawn):
        return {}
    few = own.with_draws(np.arange(len(own.drawn)) % -(-len(own.drawn) // _DRAWS_TO_SEARCH) == 0)
    rough, exact = _cost(few, flaws, base, asked, _TEMPERATURES_KEPT), _priced(own, flaws, base, asked)
    if only_temperature:
        found = min((asked._replace(temperature=each / 20) for each in (*range(1, 30), 35, 40, 50, 60)), key=rough)
    else:
        found = best_settings(rough, asked if asked.temperature else Settings())
    while exact(better := min(_around(found, asked, only_temperature), key=exact)) < exact(found):
        found = better
    if not only_temperature and (found.temperature <= _GREEDY or found.top_k == 1) and asked.temperature > _GREEDY:
        found = asked._replace(top_k=1)
    return _difference(found, asked)


def as_good(window: Window, rollouts: Mask, flaws: Flaws, change: Change) -> list[Settings]:
    """Other settings that these rollouts' draws cannot rule out, the likeliest first."""
    asked = commonest(window.stated, rollouts)
    found, cost = asked._replace(**change), _priced(window.evidence_of(rollouts), flaws, window.stated, asked)
    if found.top_k == 1:
        return []
    others = {*_around(found, asked, False), *_around(asked._replace(temperature=found.temperature), asked, False)}
    return sorted((each for each in others - {found} if cost(each) < cost(found) + _CLOSE), key=cost)


def _difference(found: Settings, asked: Settings) -> Change:
    return {name: value for name, value, stated in zip(Settings._fields, found, asked, strict=True) if value != stated}


def _cost(window: Window, flaws: Flaws, base: Table, asked: Settings, remembered: int) -> Cost:
    sampling, settings = Sampling(window.drawn, flaws, remembered), window.for_draws(base)
    return lambda tried: -float(sampling.log_chances(changed(settings, _difference(tried, asked))).sum())


def _priced(window: Window, flaws: Flaws, base: Table, asked: Settings) -> Cost:
    cost = _cost(window, flaws, base, asked, 1)

    @cache
    def priced(tried: Settings) -> float:
        change = _difference(tried, asked)
        unusual = sum(value not in _USUAL[name] for name, value in change.items() if name in _USUAL)
        hundredths = round(change.get("temperature", 1) * 100)
        unusual += (hundredths % 10 > 0) + (hundredths % 5 > 0)
        return cost(tried) / window.clumping + _PRICE * len(change) + _UNUSUAL * unusual

    return priced


def _around(found: Settings, asked: Settings, only_temperature: bool) -> list[Settings]:
    """One step away. A filter that is not yet in play may take any usual value, since a slight one needs all draws."""
    steps = []
    for name, ladder in () if only_temperature else _LADDERS.items():
        value, stated = getattr(found, name), getattr(asked, name)
        at = min(range(len(ladder)), key=lambda each: abs(ladder[each] - value))
        values = _USUAL[name] if value in (stated, ladder[0]) else (*ladder[max(at - 2, 0) : at + 3], ladder[0])
        steps += [found._replace(**{name: each}) for each in (stated, *values)]  # type: ignore[arg-type]
    now = found.temperature
    temperatures = {asked.temperature, round(now, 1), *(round(now + step, 2) for step in (-0.05, -0.01, 0.01, 0.05))}
    return [found, *steps, *(found._replace(temperature=each) for each in sorted(temperatures) if each > 0)]
