"""How much of a departure a healthy engine could show: through noise, stray tokens, or a choice of rollouts."""

from functools import cache
from itertools import product
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vllm_conformance.auditing.draws.chances import CLEARLY, Change, Flaws, Sampling, Table, changed
from vllm_conformance.auditing.draws.fitting import commonest, fitted, total
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.checks.track import Floats, Mask

_STRAYS = (0.002, 0.02, 0.1)
_NOISIER = 2.5
_SAME_TEMPERATURE = 1.04
_MATERIAL = 4
_STRAYS_IN_EACH = 1.5
_KEPT = 0.1
"""A trainer may keep as little as this share of its rollouts, by any rule."""


class Excuse(NamedTuple):
    flaws: Flaws
    change: Change
    gain: float
    """The evidence that it takes away."""


def best_excuse(own: Window, members: Mask, assumed: Table, flaws: Flaws, usual_noise: float) -> Excuse:
    """The likeliest way for a healthy engine to have drawn the members' tokens."""
    noise = max(flaws.noise, usual_noise)
    tried = [flaws, *(Flaws(*each) for each in product((noise, _NOISIER * noise), _STRAYS))]
    likelihoods = {each: total(own, each, assumed) for each in tried}
    likeliest = max(likelihoods, key=likelihoods.__getitem__)
    excuses = [(likeliest, Change(), likelihoods[likeliest])]
    temperature = commonest(assumed, members).temperature
    for each in dict.fromkeys([flaws, likeliest]) if temperature else ():
        change = fitted(own, members, each, assumed, only_temperature=True)
        if own.states_temperature[members].mean() <= 0.5:
            excuses += [(each, its, total(own, each, changed(assumed, its))) for its in (change, {"temperature": 0.0})]
        elif change:
            nearly = assumed.copy()
            nearly[0] *= np.clip(change["temperature"] / temperature, 1 / _SAME_TEMPERATURE, _SAME_TEMPERATURE)
            sampling = Sampling(own.drawn, each)
            before, after = (sampling.log_chances(own.for_draws(its)) for its in (assumed, changed(assumed, change)))
            selected = likelihoods[each] + _by_selection(own.sums(after - before), own.sizes)
            excuses.append((each, change, max(total(own, each, nearly), selected)))
    likeliest, change, likelihood = max(excuses, key=lambda each: each[2])
    return Excuse(likeliest, change, (likelihood - likelihoods[flaws]) / own.clumping)


def is_material(own: Window, members: Mask, assumed: Table, found: Table, noise: float) -> bool:
    """Whether the two differ in temperature, or in draws that lie further from any edge than noise can move them."""
    assumed, found = (own.for_draws(each) for each in (assumed, found))
    ratios = found[0] / np.where(is_greedy := assumed[0] == 0, np.inf, assumed[0])
    if np.mean(~is_greedy & (np.abs(ratios - 1) > _SAME_TEMPERATURE - 1)) > 0.5:
        return True
    assumed[1, is_greedy] = 1
    tempered = Sampling(own.drawn, Flaws(noise)).under(changed(found, {"top_k": 0}))
    came = own.drawn.band >= tempered.kept(assumed, CLEARLY)
    missing = 1 - tempered.mass(tempered.kept(found, CLEARLY)) / tempered.mass(tempered.kept(assumed))
    # A few rollouts may have been picked just for the stray token or two that each has.
    strays = _STRAYS_IN_EACH * members.sum() * (members.mean() < 0.5)
    return bool(max(came.sum() - strays, 0) + missing.clip(min=0).sum() >= _MATERIAL)


def _by_selection(gains: Floats, sizes: Floats) -> float:
    """How much of the rollouts' log likelihood ratios a rule that keeps some of them can give.

    It makes no rollout more than 1/`_KEPT` times as likely. The rule that comes nearest to the other temperature
    keeps each in proportion to its ratio, up to that cap.
    """
    lifts = np.interp(sizes * gains.sum() / sizes.sum(), *_lifts())
    return float(np.minimum(gains + lifts, -np.log(_KEPT))[sizes > 0].sum())


@cache
def _lifts() -> tuple[Floats, Floats]:
    """For each mean of the log ratio, the log of the factor that makes up for what the cap takes away."""
    means, lifts = np.geomspace(0.01, 30, 50), np.linspace(0, 30, 600)
    normal = np.array([NormalDist().inv_cdf(each) for each in (np.arange(500) + 0.5) / 500])
    ratios = (np.exp(np.sqrt(2 * mean) * normal - mean + lifts[:, None]) for mean in means)
    return means, np.array([np.interp(1, each.clip(max=1 / _KEPT).mean(1), lifts) for each in ratios])
