"""Takes draws a window at a time, and gathers what the windows show into faults."""

import numpy as np

from vllm_conformance.auditing.draws.accounts import Search
from vllm_conformance.auditing.draws.sight import Sight
from vllm_conformance.auditing.draws.telling import SUBJECTS, Story
from vllm_conformance.auditing.draws.window import Sample, Window
from vllm_conformance.auditing.inspection import Conclusion, Fault
from vllm_conformance.checks.track import Integers

WINDOW = 40_000
"""So many draws are judged together. They show a filter that removes a thousandth of the mass, and are too few for
a slight error of the reference to pass for one."""

_LEAST_NOISE = 0.02
_MOST_NOISE = 0.3
_LEANS = 3.0
_SHOW_A_TEMPERATURE = 200
_SHOW_GREED = 16
"""So many draws make a check, even where no narrower filter than the stated one could show."""
_MOST_STORIES = 3


class Judge:
    def __init__(self, usual_noise: float, window: int = WINDOW) -> None:
        self._usual_noise, self._window = usual_noise, window
        self._search, self._sight = Search(usual_noise), Sight()
        self._waiting: list[Sample] = []
        self._stories: dict[str, Story] = {}
        self._undecided: list[tuple[Integers, dict[str, float]]] = []
        """Earlier windows without a fault, with what they leaned to."""
        self._held = self._checked = self._draws = 0
        self._is_greedy = True

    def add(self, sample: Sample) -> None:
        self._waiting.append(sample)
        self._held += len(sample.places)
        # Half a window stays behind, so that the last one is not too small to show anything.
        if self._held >= 1.5 * self._window:
            self._judge(int(np.cumsum([len(each.places) for each in self._waiting]).searchsorted(self._window)) + 1)

    def _judge(self, count: int) -> None:
        samples, self._waiting = self._waiting[:count], self._waiting[count:]
        self._held = sum(len(each.places) for each in self._waiting)
        window, search = Window.of(samples), self._search
        # The best token's logprob may hardly move, so the others tell the noise.
        exposed = np.concatenate([each.gaps[each.spectrum.rank > 1] for each in samples])
        noise = 1.5 * float(np.median(exposed)) if len(exposed) else self._usual_noise
        del samples
        picks = search.assign(window, min(max(noise, _LEAST_NOISE), _MOST_NOISE))
        self._checked += len(window)
        self._is_greedy &= not window.stated[0].any()
        self._draws += int(window.counts.sum() / window.clumping)
        self._sight.add(window, search.assumed(window, picks), search.flaws, search.threshold)
        for index, account in enumerate(search.accounts):
            if (members := picks == index).any():
                if (key := repr((account.change, account.is_fault))) not in self._stories:
                    story = self._stories[key] = Story.of(account, window, members, search.flaws)
                    # A slight fault in all rollouts may have stayed just below the threshold until now.
                    for nths, leanings in self._undecided if account.is_fault and members.all() else ():
                        if leanings.get(account.lead, 0.0) > _LEANS:
                            story.include(nths)
                self._stories[key].add(window, members, search.flaws)
        leanings = {name: evidence for name, evidence in search.leanings.items() if evidence > _LEANS}
        if leanings and not any(search.accounts[each].is_fault for each in set(picks.tolist()) - {-1}):
            self._undecided.append((window.nths, leanings))

    def conclude(self) -> Conclusion:
        if self._waiting:
            self._judge(len(self._waiting))
        stories = sorted(self._stories.values(), key=lambda each: -each.size)
        guilty = [each for each in stories if each.account.is_fault]
        faults = [_fault(own) for cause in SUBJECTS if (own := [each for each in guilty if each.cause == cause])]
        notes = [each.note() for each in stories if not each.account.is_fault][:_MOST_STORIES]
        if not faults and (blind := self._sight.note(self._draws)):
            notes.append(blind)
        reason = f"{self._draws:,} independent draws are too few to show any filter"
        if not self._checked:
            reason = "no rollout has tokens that were drawn freely from the model's own distribution"
        is_enough = self._sight.seen or self._draws >= (_SHOW_GREED if self._is_greedy else _SHOW_A_TEMPERATURE)
        figures = {
            "rollouts": self._checked,
            "independent_draws": self._draws,
            "widest_visible": self._sight.widest,
            "fits": [
                {"rollouts": each.size, "fault": each.account.is_fault} | each.found._asdict() for each in stories
            ],
        }
        return Conclusion(self._checked if faults or is_enough else 0, faults, reason, notes, {"draws": figures})


def _fault(stories: list[Story]) -> Fault:
    """Those of one cause, the commonest first."""
    first, told = stories[0], [each.text() for each in stories[:_MOST_STORIES]]
    if len(stories) > 1:
        told = [f"in {story.size:,}, {text}" for story, text in zip(stories, told, strict=False)]
    if rest := sum(each.size for each in stories[_MOST_STORIES:]):
        told.append(f"{rest:,} differ in other such ways")
    advice = ". If it was meant, state it with --sampling" * (first.cause == "hidden-filter")
    nths = np.concatenate([part for each in stories for part in each.nths])
    gains = np.concatenate([part for each in stories for part in each.gains])
    return Fault(
        SUBJECTS[first.cause],
        first.cause,
        "; ".join(told) + advice,
        first.expected(),
        first.observed(),
        list(dict.fromkeys(nths[np.argsort(-gains, kind="stable")].tolist())),
    )
