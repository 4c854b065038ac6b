"""Takes from each rollout the tokens that should be free draws from the model."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from vllm_conformance.auditing.draws.judge import Judge
from vllm_conformance.auditing.draws.window import Sample
from vllm_conformance.auditing.inspection import Audited, Batch, Conclusion, Inspector
from vllm_conformance.reference.spectrum import Settings

_FAR_OFF = 1.5
"""A token whose logprob is off by this much was forced, or was drawn from other logits than the reference has."""


class Draws(Inspector):
    """The tokens are draws from the model at the stated temperature, through the stated `top_k`, `top_p` and `min_p`
    and no other filter. A greedy rollout takes the best token."""

    id = "audit.draws"
    effect = "tokens were not sampled with the stated temperature and filters"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._judge, self._skipped = Judge(self.options.noise), Counter[str]()

    def see(self, batch: Batch) -> None:
        for member in batch.members:
            if member.blame:
                self._skipped["audit.logprobs already blames them"] += 1
            elif not member.completion.request.with_params(min_tokens=None).leaves_scores_alone:
                self._skipped["penalties, biases, banned tokens or a grammar were stated for them"] += 1
            elif sample := self._sample(member):
                self._judge.add(sample)

    def _sample(self, member: Audited) -> Sample | None:
        if not (member.is_compared and (engine := member.engine) and (spectrum := engine.scores.spectrum)):
            return None
        params, rows, gaps = member.completion.params, np.array(engine.job.surveyed), np.zeros(len(engine.job.ids))
        gaps[engine.rows.filled] = np.abs(engine.rows.firsts)
        places, gaps = engine.job.offsets[rows], gaps[rows]
        usable = (places >= (params.get("min_tokens") or 0)) & (gaps < _FAR_OFF) & np.isfinite(spectrum.own)
        if not usable.any():
            return None
        stated, given = Settings.of(params), (self.options.sampling or {}, member.rollout.sampling_params or {})
        is_greedy = params["temperature"] == 0 or stated.top_k == 1
        return Sample(
            member.nth,
            Settings(0.0) if is_greedy else stated,
            is_greedy or any(each.get("temperature") is not None for each in given),
            np.array(member.rollout.token_ids, np.int64),
            hash(tuple(member.rollout.prompt_ids)),
            places[usable],
            spectrum[usable],
            gaps[usable],
            len(engine.job.ids),
        )

    def conclude(self) -> Conclusion:
        found = self._judge.conclude()
        notes = [f"In {count:,} of the rollouts no draw was judged: {why}." for why, count in self._skipped.items()]
        if notes and not found.figures["draws"]["rollouts"]:
            return replace(found, not_applicable=f"no rollout's draws can be judged: {', or '.join(self._skipped)}")
        return replace(found, notes=[*found.notes, *notes])
