"""Finds the settings that drew a window's tokens, and the rollouts that each of them drew.

The evidence is a likelihood ratio against the settings that are assumed so far. Under those its mean is 1, so it
reaches 1/rate with a chance of at most `rate`, however many rollouts there are.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vllm_conformance.auditing.draws.chances import SHARP, Change, Flaws, Sampling, Table, changed
from vllm_conformance.auditing.draws.excuses import Excuse, best_excuse, is_material
from vllm_conformance.auditing.draws.fitting import commonest, fitted, total
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.checks.track import Floats, Integers, Mask
from vllm_conformance.families.sampling.tail import FALSE_ALARM_RATE
from vllm_conformance.reference.draws import CUTS, Cut
from vllm_conformance.reference.explaining.gaps import shares
from vllm_conformance.reference.spectrum import Settings

SCREENED = (Cut("top_k", 2), Cut("top_p", 0.5), *CUTS)
PER_SETTING = 4.5
"""A fit picks each setting among about 90 values, and the evidence must pay for that."""

_WORTH_A_FIT = 9.0
_SHARES = (1.0, 0.9, 0.5, 0.2, 0.05, 0.01)
_NOT_ALL = 6.0
"""The evidence that it takes to say that a fault spares some rollouts."""
_CLEAR = 5.0
_RARE = 0.1
_MOST_FITS = 4
_MOST_FAULTS = 8
_WARMTHS = (0.6, 0.88, 1.25)
_NEARLY_GREEDY = 0.06
"""Noise hides any multiple of a lower temperature."""
_SURVIVES = 0.25
"""So much of the evidence must be left when noise, stray tokens and selection have explained what they can."""


@dataclass(frozen=True, eq=False)
class Account:
    change: Change
    """What is not as stated."""
    is_fault: bool
    """Otherwise it is a temperature that was not stated, or that selection can mimic."""
    lead: str = ""
    """The guess that led to it."""


class Search:
    """It remembers its accounts, so that a long file's windows get the same words and need no fit."""

    def __init__(self, usual_noise: float) -> None:
        self.accounts: list[Account] = []
        self.flaws = Flaws(0.0)
        self.leanings: dict[str, float] = {}
        """For each guess, the evidence that it holds in all rollouts of the last window."""
        self._usual_noise, self._windows = usual_noise, 0
        self._shares: dict[Account, float] = {}
        """Of the last window's rollouts."""

    @property
    def threshold(self) -> float:
        """The nth window gets 1/(n(n+1)) of the rate, so that any number of them stays within it."""
        return math.log(self._windows * (self._windows + 1) / FALSE_ALARM_RATE)

    def assign(self, window: Window, noise: float) -> Integers:
        """For each rollout, the index of its account, or -1 if it is as stated. `noise` is what its logprobs show."""
        self._windows += 1
        self.accounts = [each for each in self.accounts if each.is_fault or self._shares[each]]
        self.flaws = self.flaws._replace(noise=max(noise, self.flaws.noise))
        known, picks = len(self.accounts), self._picks(window, len(self.accounts))
        for _ in range(_MOST_FITS):
            if sum(each.is_fault for each in self.accounts) >= _MOST_FAULTS or not self._learns(window, picks):
                break
            picks = self._picks(window, known)
        if len(self.accounts) > known + 1:  # The first may have been a compromise between two faults.
            for index in range(known, len(self.accounts)):
                if (members := picks == index).any() and self.accounts[index].is_fault:
                    change = fitted(window, members, self.flaws, window.stated)
                    self.accounts[index] = Account(
                        change, _is_fault(change, window, members), self.accounts[index].lead
                    )
            picks = self._picks(window, known)
        self._shares = {each: float(np.mean(picks == index)) for index, each in enumerate(self.accounts)}
        return picks

    def assumed(self, window: Window, picks: Integers) -> Table:
        settings = window.stated.copy()
        for index, account in enumerate(self.accounts):
            settings[:, picks == index] = changed(settings[:, picks == index], account.change)
        return settings

    def _picks(self, window: Window, known: int) -> Integers:
        """An account of an earlier window must be proved again, unless it has just held in most rollouts."""
        if not self.accounts:
            return np.full(len(window), -1)
        sampling = Sampling(window.drawn, self.flaws)
        stated = sampling.log_chances(window.for_draws(window.stated))
        columns = [np.zeros(len(window))]
        for index, account in enumerate(self.accounts):
            settings = changed(window.stated, account.change)
            gains = sampling.log_chances(window.for_draws(settings)) - stated
            applies = (settings != window.stated).any(0) & ((window.stated[0] > 0) | ("temperature" in account.change))
            if account.is_fault and account.change.keys() == {"temperature"}:
                applies &= window.states_temperature
            evidence = window.evidence(gains)[applies]
            holds = index >= known or (self._shares[account] > 0.5 and evidence.sum() > 0)
            holds = holds or _in_part(evidence)[0] > self.threshold
            columns.append(np.where(applies & holds, window.sums(gains), -np.inf))
        return _likeliest(np.column_stack(columns)) - 1

    def _learns(self, window: Window, picks: Integers) -> bool:
        """Whether it finds something that the accounts so far leave unexplained."""
        assumed, sampling = self.assumed(window, picks), Sampling(window.drawn, self.flaws)
        leads = {name: (*_in_part(gains), gains) for name, gains in _screen(window, sampling, assumed)}
        self.leanings = {name: float(gains.sum()) for name, (_, _, gains) in leads.items()}
        lead = max(leads, key=lambda name: leads[name][0])
        evidence, members, _ = leads[lead]
        if evidence < _WORTH_A_FIT:
            return False
        before = sampling.log_chances(window.for_draws(assumed))
        # Where no temperature was stated, the one that fits the others is the one to begin with.
        is_fault = np.array([*(each.is_fault for each in self.accounts), False])[picks]
        base = np.where(is_fault, window.stated, assumed)
        for _ in range(2):
            suspects, change = members, fitted(window, members, self.flaws, base)
            found = changed(base, change)
            evidence, members = _in_part(window.evidence(sampling.log_chances(window.for_draws(found)) - before))
            members &= (found != assumed).any(0)
            if (members != suspects).sum() <= suspects.sum() / 20 or not members.any():
                break
        if evidence < self.threshold + PER_SETTING * len(change) or not window.sizes[members].sum():
            return False
        members &= window.states_temperature | np.isclose(base[0], temperature := commonest(base, members).temperature)

        needs, is_stated = self.threshold + PER_SETTING * len(change), window.states_temperature[members].mean() > 0.5
        # The members may be just the far end of something harmless that all rollouts share, so both need a look.
        for these in [members] if members.all() else [np.ones_like(members), members]:
            own = window.evidence_of(these)
            excuse = best_excuse(own, these, assumed, self.flaws, self._usual_noise)
            plain = gain = evidence
            if these is members:
                null = total(own, self.flaws, assumed)
                plain, gain = (
                    (total(own, each, found) - null) / window.clumping for each in (self.flaws, excuse.flaws)
                )
            left = max(plain, gain) - excuse.gain
            if not is_stated:  # The members were picked for fitting, so the other temperature may pick its own.
                others = sampling.log_chances(window.for_draws(changed(assumed, excuse.change))) - before
                left = min(left, evidence - _in_part(window.evidence(others))[0])
            if left < (min(needs, _SURVIVES * plain) if is_stated else needs):
                return self._adopts(excuse, these.mean() > 0.5)
        if not is_material(own, members, assumed, found, max(self.flaws.noise, self._usual_noise)):
            return self._adopts(excuse, members.mean() > 0.5)
        if temperature != commonest(window.stated, members).temperature:
            change = {"temperature": temperature} | change
        self.accounts.append(Account(change, _is_fault(change, window, members), lead))
        return True

    def _adopts(self, excuse: Excuse, in_most: bool) -> bool:
        """Whether it is news. What it explains is then assumed, so that it hides no fault."""
        is_noisier = in_most and excuse.flaws != self.flaws
        self.flaws = excuse.flaws if is_noisier else self.flaws
        is_new = bool(excuse.change) and all(each.change != excuse.change for each in self.accounts)
        self.accounts += [Account(excuse.change, False)] * is_new
        return is_new or is_noisier


def _is_fault(change: Change, window: Window, members: Mask) -> bool:
    return bool(change.keys() - {"temperature"} or (change and window.states_temperature[members].mean() > 0.5))


def _screen(window: Window, sampling: Sampling, assumed: Table) -> Iterator[tuple[str, Floats]]:
    """Each rollout's evidence for each of some guesses, which are quick to try and near enough to any fault."""
    settings, off = window.for_draws(assumed), Settings()._asdict()
    before, sharply = sampling.log_chances(settings), sampling.log_chances(settings, SHARP)
    for cut in SCREENED:
        if (narrower := narrowed(settings, cut)) is not None:
            yield str(cut), window.evidence(sampling.log_chances(narrower, SHARP) - np.maximum(before, sharply))
    guesses = {"greedy": changed(settings, {"temperature": 0.0})}
    if len(filters := [name for nth, name in enumerate(off) if nth and (assumed[nth] != off[name]).any()]):
        guesses |= {f"no {name}": changed(settings, {name: off[name]}) for name in filters}
        guesses["no filter"] = changed(settings, {name: off[name] for name in filters})
    for warmth in _WARMTHS:
        temperature = np.where(settings[0] > _NEARLY_GREEDY, settings[0] * warmth, warmth**3 / 2)
        guesses[f"temperature times {warmth}"] = changed(settings, {"temperature": temperature})
    for name, guess in guesses.items():
        yield name, window.evidence(sampling.log_chances(guess) - before)


def narrowed(settings: Table, cut: Cut) -> Table | None:
    """With that filter too, or `None` if all have a narrower one of its kind."""
    now = settings[Settings._fields.index(cut.name)]
    is_wider = {"top_k": (now == 0) | (now > cut.value), "top_p": now > cut.value, "min_p": now < cut.value}[cut.name]
    return changed(settings, {cut.name: np.where(is_wider, cut.value, now)}) if is_wider.any() else None


def _in_part(gains: Floats) -> tuple[float, Mask]:
    """The evidence that something holds in some share of the rollouts, and those in which it likely does."""
    tried = np.array([*_SHARES, 1 / (len(gains) + 1)])[:, None]
    with np.errstate(divide="ignore"):
        spared = np.log1p(-tried)
    each = np.logaddexp(spared, np.log(tried) + gains).sum(1)
    best = 0 if each[0] > max(each.max() - _NOT_ALL, 0) else each.argmax()
    return float(np.logaddexp.reduce(each) - math.log(len(each))), np.log(tried[best]) + gains > spared[best]


def _likeliest(table: Floats) -> Integers:
    """The column for each row of log likelihoods. One column takes all its rows unless some clearly need another."""
    found = shares(table)
    picks = found.argmax(1)
    for column in range(1, table.shape[1]):
        # Beside a rare fault, some sound rollouts fit it a little by chance.
        gains = table[:, column] - np.delete(table, column, axis=1).max(1)
        unclear = gains < math.log(len(table)) + _CLEAR
        if 0 < np.mean(~unclear) < _RARE and _in_part(gains[unclear])[0] < _CLEAR:
            found[unclear, column] = 0.0
            picks = found.argmax(1)
    usual = np.bincount(picks, minlength=2)[1:].argmax() + 1
    if (rows := np.isfinite(table[:, usual])).any():
        with np.errstate(divide="ignore"):
            mixed = np.logaddexp.reduce(table[rows] + np.log(found[rows].mean(0)), axis=1).sum()
        if table[rows, usual].sum() > max(mixed - _NOT_ALL, 0):
            picks[rows] = usual
    return np.asarray(picks)
