"""Takes the rollouts' draws a window at a time, and gathers what each window shows into faults."""

from typing import Any

import numpy as np

from vllm_conformance.auditing.draws.accounts import Account, Search
from vllm_conformance.auditing.draws.sight import Sight
from vllm_conformance.auditing.draws.telling import SUBJECTS, Story
from vllm_conformance.auditing.draws.window import Sample, Window
from vllm_conformance.auditing.inspection import Audited, Batch, Conclusion, Fault, Inspector
from vllm_conformance.checks.track import Floats, Integers
from vllm_conformance.reference.spectrum import Settings

WINDOW = 40_000
"""So many draws are judged together. They show a filter that removes a thousandth of the mass, and are too few for
a slight error of the reference to pass for one."""

_LEAST_NOISE = 0.02
_MOST_NOISE = 0.3
_FAR_OFF = 1.5
"""A token whose logprob is off by this much was forced, or was drawn from other logits than the reference has."""
_LEANS = 3.0
_MOST_STORIES = 3


class Draws(Inspector):
    """The tokens are draws from the model at the stated temperature, through the stated `top_k`, `top_p` and `min_p`
    and no other filter. A greedy rollout takes the best token."""

    id = "audit.draws"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._search, self._sight = Search(self.options.noise), Sight()
        self._waiting: list[tuple[Sample, Floats]] = []
        self._stories: dict[Account, Story] = {}
        self._undecided: list[tuple[Integers, dict[str, float]]] = []
        """Earlier windows without a fault, with what they leaned to."""
        self._checked = self._greedy = self._draws = self._edited = self._blamed = 0

    def see(self, batch: Batch) -> None:
        for member in batch.members:
            if taken := self._taken(member):
                self._waiting.append(taken)
        # Half a window stays behind, so that the last one is not too small to show anything.
        while (ends := np.cumsum([0, *(len(each.places) for each, _ in self._waiting)]))[-1] >= 1.5 * WINDOW:
            self._judge(int(ends.searchsorted(WINDOW)))

    def _taken(self, member: Audited) -> tuple[Sample, Floats] | None:
        """Its draws, and the gaps in their logprobs."""
        if not (member.is_compared and (engine := member.engine) and (spectrum := engine.scores.spectrum)):
            return None
        request = member.completion.request
        if member.blame or not request.with_params(min_tokens=None).leaves_scores_alone:
            self._blamed, self._edited = self._blamed + bool(member.blame), self._edited + (not member.blame)
            return None
        rows, gaps = np.array(engine.job.surveyed), np.zeros(len(engine.job.ids))
        gaps[engine.rows.filled] = np.abs(engine.rows.firsts)
        places, gaps = engine.job.offsets[rows], gaps[rows]
        usable = (places >= (request.params.get("min_tokens") or 0)) & (gaps < _FAR_OFF)
        if not (usable := usable & np.isfinite(spectrum.own)).any():
            return None
        stated = Settings.of(request.params)
        given = (self.options.sampling or {}), (member.rollout.sampling_params or {})
        is_greedy = request.params["temperature"] == 0 or stated.top_k == 1
        sample = Sample(
            member.nth,
            Settings(0.0) if is_greedy else stated,
            is_greedy or any(each.get("temperature") is not None for each in given),
            np.array(member.rollout.token_ids, np.int64),
            hash(tuple(member.rollout.prompt_ids)),
            places[usable],
            spectrum[usable],
            len(engine.job.ids),
        )
        return sample, gaps[usable]

    def _judge(self, count: int) -> None:
        (samples, gaps), self._waiting = zip(*self._waiting[:count], strict=True), self._waiting[count:]
        window, search = Window.of(samples), self._search
        # The best token's logprob may hardly move, so the others tell the noise.
        exposed = np.concatenate(gaps)[np.concatenate([each.spectrum.rank for each in samples]) > 1]
        noise = 1.5 * float(np.median(exposed)) if len(exposed) else self.options.noise
        del samples
        picks = search.assign(window, min(max(noise, _LEAST_NOISE), _MOST_NOISE))
        self._checked += len(window)
        self._greedy += int((window.stated[0] == 0).sum())
        self._draws += int(window.counts.sum() / window.clumping)
        self._sight.add(window, search.assumed(window, picks), search.flaws, search.threshold)
        for index, account in enumerate(search.accounts):
            if (members := picks == index).any():
                if account not in self._stories:
                    story = self._stories[account] = Story.of(account, window, members, search.flaws)
                    # A slight fault in all rollouts may have stayed just below the threshold until now.
                    for nths, leanings in self._undecided if account.is_fault and members.all() else ():
                        if leanings.get(account.lead, 0.0) > _LEANS:
                            story.include(nths)
                self._stories[account].add(window, members, search.flaws)
        leanings = {name: evidence for name, evidence in search.leanings.items() if evidence > _LEANS}
        if leanings and not any(search.accounts[each].is_fault for each in set(picks.tolist()) - {-1}):
            self._undecided.append((window.nths, leanings))

    def conclude(self) -> Conclusion:
        if self._waiting:
            self._judge(len(self._waiting))
        stories = sorted(self._stories.values(), key=lambda each: -each.size)
        guilty = [each for each in stories if each.account.is_fault]
        faults = [_fault(own) for cause in SUBJECTS if (own := [each for each in guilty if each.cause == cause])]
        notes = [each.note() for each in stories if not each.account.is_fault]
        if not faults and (blind := self._sight.note(self._draws)):
            notes.append(blind)
        if self._edited:
            notes.append(
                f"The draws of {self._edited:,} rollouts were not judged, since penalties, biases or banned tokens "
                "were stated for them."
            )
        reason = f"{self._draws:,} independent draws are too few to show any filter"
        if not self._checked:
            reason = "no rollout has tokens that were drawn freely from the model's own distribution"
            reason = "audit.logprobs already blames the rollouts" if self._blamed else reason
        checked = self._checked if faults or self._sight.seen else self._greedy
        figures = {
            "rollouts": self._checked,
            "independent_draws": self._draws,
            "widest_visible": self._sight.widest,
            "fits": [{"rollouts": each.size, "fault": each.account.is_fault} | each.found._asdict() for each in stories],
        }
        return Conclusion(checked, faults, reason, notes, {"draws": figures})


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
