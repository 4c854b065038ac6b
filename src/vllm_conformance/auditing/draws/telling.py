"""Puts an account of the draws into words, with counts that bear it out."""

from dataclasses import dataclass, field

import numpy as np

from vllm_conformance.auditing.draws.accounts import Account
from vllm_conformance.auditing.draws.chances import CLEARLY, Flaws, Sampling, changed
from vllm_conformance.auditing.draws.fitting import as_good, commonest
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.checks.track import Integers, Mask
from vllm_conformance.reference.explaining.guesses import MODE
from vllm_conformance.reference.spectrum import Numbers, Settings
from vllm_conformance.results.causes import Cause

SUBJECTS = {"hidden-filter": "hidden filter", "ignored-filter": "ignored filter", "logprobs-mode": MODE}

_MOST_RIVALS = 2


@dataclass
class Story:
    """It begins with the first window in which the account holds, and adds up the counts of all."""

    account: Account
    stated: Settings
    states_temperature: bool
    rivals: list[Settings]
    draws: int = 0
    seen: int = 0
    due: float = 0.0
    """The draws of the telling kind: how many came, and how many should have."""
    nths: list[Integers] = field(default_factory=list)
    gains: list[Numbers] = field(default_factory=list)

    @staticmethod
    def of(account: Account, window: Window, members: Mask, flaws: Flaws) -> "Story":
        rivals = as_good(window, members, flaws, account.change) if account.is_fault else []
        is_stated = bool(window.states_temperature[members].mean() > 0.5)
        return Story(account, commonest(window.stated, members), is_stated, rivals[:_MOST_RIVALS])

    @property
    def found(self) -> Settings:
        return self.stated._replace(**self.account.change)

    @property
    def narrower(self) -> list[str]:
        return _narrower(self.found, self.stated)

    @property
    def is_greedy(self) -> bool:
        return self.stated.temperature == 0

    @property
    def cause(self) -> Cause:
        if self.narrower and not self.is_greedy:
            return "hidden-filter"
        return "ignored-filter" if self.is_greedy or _narrower(self.stated, self.found) else "logprobs-mode"

    def add(self, window: Window, members: Mask, flaws: Flaws) -> None:
        own = window.with_draws(members[window.owners])
        sampling, band = Sampling(own.drawn, flaws, 2), own.drawn.band
        stated = own.for_draws(own.stated)
        found = changed(stated, self.account.change)
        self.nths.append(window.nths[members])
        self.gains.append(own.sums(sampling.log_chances(found) - sampling.log_chances(stated))[members].astype("f"))
        self.draws += len(own.drawn)
        # Filters are counted at the temperature that fits, so that a lower one cannot pass for them.
        tempered = sampling.under(
            changed(stated, {"temperature": found[0]}) if self.cause != "logprobs-mode" else stated
        )
        if self.cause == "hidden-filter":
            edge, whole = tempered.kept(found, CLEARLY), tempered.kept(stated)
            self.seen += int(((band >= edge) & (band < whole)).sum())
            self.due += float((1 - tempered.mass(edge) / tempered.mass(whole)).clip(min=0).sum())
        elif self.cause == "ignored-filter":
            edge = tempered.kept(changed(stated, {"top_k": 1}) if self.is_greedy else stated, CLEARLY)
            self.seen += int((band >= edge).sum())
        else:
            self.seen += int((band == 0).sum())
            self.due += float((1 / tempered.mass(tempered.kept(stated))).sum())

    def include(self, nths: Integers) -> None:
        """Rollouts whose draws are no longer at hand."""
        self.nths.append(nths)
        self.gains.append(np.zeros(len(nths), np.float32))

    @property
    def size(self) -> int:
        return sum(map(len, self.nths))

    def _kind(self) -> str:
        if self.cause == "hidden-filter":
            return "lie clearly beyond that cut"
        if self.cause == "ignored-filter":
            return "are clearly not the best token" if self.is_greedy else "lie clearly beyond the stated cut"
        return "are the model's best token"

    def expected(self) -> str:
        return f"{f'about {self.due:,.0f}' if self.due else 'hardly any'} of {self.draws:,} draws {self._kind()}"

    def observed(self) -> str:
        return f"{self.seen:,}"

    def text(self) -> str:
        fits = f"the tokens fit {self.found}"
        if self.cause == "hidden-filter":
            claim = f"a hidden {_named(self.narrower, self.found)} applied: {fits}"
            if self.found.top_k == 1:
                claim = "a hidden top_k 1 was applied, or temperature 0, which draws alike: the tokens are greedy"
        elif self.is_greedy:
            claim = f"the rollouts are not greedy: {fits}"
        elif self.cause == "ignored-filter":
            claim = f"the stated {_named(_narrower(self.stated, self.found), self.stated)} not applied: {fits}"
        else:
            claim = f"the tokens were drawn at another temperature: they fit {self.found}"
        if self.states_temperature or self.stated != self.stated.unfiltered:
            claim += f" where {'greedy sampling' if self.is_greedy else self.stated} was stated"
        due = f"about {self.due:,.0f} would" if self.due else "hardly any should"
        if self.cause == "hidden-filter":
            due += " without it"
        elif self.due:
            due += f" be at temperature {self.stated.temperature:g}"
        text = f"{claim} ({self.seen:,} of {self.draws:,} draws {self._kind()}, and {due})"
        if self.rivals:
            text += f". The draws are too few to rule out {', or '.join(map(str, self.rivals))}"
        return text

    def note(self) -> str:
        """For an account that is no fault."""
        fits = f"temperature {self.found.temperature:g}" if self.found.temperature else "greedy sampling"
        start = f"The tokens of {self.size:,} rollout{'s' * (self.size > 1)} fit {fits}"
        if not self.states_temperature:
            return f"{start}. No temperature was stated; state it with --sampling to have it checked."
        return (
            f"{start} a little better than the stated {self.stated.temperature:g}. That is no finding, since noise, "
            "or keeping rollouts by reward or length, can do as much."
        )


def _narrower(these: Settings, those: Settings) -> list[str]:
    """The filters that remove more in `these`."""
    top_k = 0 < these.top_k < (those.top_k or np.inf)
    flags = top_k, these.top_p < those.top_p, these.min_p > those.min_p
    return [name for name, flag in zip(Settings._fields[1:], flags, strict=True) if flag]


def _named(names: list[str], settings: Settings) -> str:
    """With the verb."""
    return " and ".join(f"{name} {getattr(settings, name):g}" for name in names) + (" were" if names[1:] else " was")
