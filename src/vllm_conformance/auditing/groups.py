"""`audit.groups`: whether rollouts of one prompt repeat each other more than their own probabilities allow.

A token's *surprise* is minus the log of its chance. Of n independent draws, some m begin with the same tokens, whose
surprise is s, with a chance of at most C(n, m) exp(-(m - 1) s). As in `rollout.`'s rule for a live group, the log of
one over that is their luck. Rollouts are kept as hashes of their first tokens, so that they need not be neighbours.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vllm_conformance.auditing.inspection import Audited, Batch, Conclusion, Fault, Inspector
from vllm_conformance.checks.rows import Rows
from vllm_conformance.checks.track import Floats, Integers, Mask
from vllm_conformance.families.rollout.groups import log_chances
from vllm_conformance.reference.scored import Scored
from vllm_conformance.reference.spectrum import Settings

LENGTHS = np.array([4, 8, 16, 24, 32, 48, 64, 128, 256, 1024, 4096, 2**31])
"""The beginnings that are compared. The last is the whole output."""
_AUDITS_A_FALSE_ALARM = 1e5
_ENOUGH_TO_JOIN = math.log(1e3)
_SLACK = 0.25
"""Taken off each surprise, since rounding moves it a little, and many members multiply that."""
_NEAR_TIE = 0.15
_MOST_SHOWN_BY_A_TOKEN = 6.0
_SHOWN_BY_NOISE = 0.03
_MOST_BELIEVED = 2.0
"""The stated chances are believed up to this many times the surprise that the reference vouches for."""

FACTS = np.dtype([(name, np.int64) for name in ("prompt", "record", "source", "seed", "choices", "tokens")])


@dataclass(frozen=True)
class _Repeat:
    members: Integers
    group: int
    tokens: int
    is_whole: bool
    luck: float


class Groups(Inspector):
    """Sampled rollouts of one prompt are independent draws: they do not repeat each other, wholly or in their first
    tokens, far more than their own probabilities allow."""

    id = "audit.groups"
    effect = "rollouts of one prompt copy each other instead of being independent samples"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._facts, self._beginnings, self._surprises = array("q"), array("q"), array("d")
        self._scored = bytearray()
        self._stated = self._vouched = 0.0
        self._source, self._last = 0, ("", 0)

    def read(self, members: Sequence[Audited]) -> None:
        for member in members:
            rollout, params = member.rollout, member.completion.params
            self._source += rollout.file != self._last[0] or rollout.line <= self._last[1]
            self._last = rollout.file, rollout.line
            prompt, seed = hash(tuple(rollout.prompt_ids)), params.get("seed")
            beginnings = _beginnings(member, prompt)
            record = hash((beginnings[-1], rollout.id, rollout.logprobs.tobytes()))
            seeded = 0 if seed in (None, -1) else hash((prompt, seed))
            self._facts.extend([prompt, record, self._source, seeded, params.get("n", 1), len(rollout.token_ids)])
            self._beginnings.extend(beginnings)
            self._surprises.extend(_up_to_each_length(self._stated_surprise(member)).tolist())
            self._scored.append(False)

    def see(self, batch: Batch) -> None:
        for member in batch.members:
            self._scored[member.nth] = True
            at = slice(member.nth * len(LENGTHS), (member.nth + 1) * len(LENGTHS))
            stated, found = np.array(self._surprises[at]), np.zeros(len(LENGTHS))
            if member.engine and member.is_compared and member.completion.params["temperature"]:
                found = _up_to_each_length(_vouched_surprise(member.engine))
                if stated[-1] and (not member.blame or member.is_off_in_the_model):
                    found = stated if self._is_confirmed(member) else np.minimum(stated, _MOST_BELIEVED * found)
            self._stated, self._vouched = self._stated + stated[-1], self._vouched + min(found[-1], stated[-1])
            self._surprises[at] = array("d", found.tolist())

    def _stated_surprise(self, member: Audited) -> Floats:
        """Of each token, if the engine's logprobs are the chances with which they were drawn."""
        completion, settings = member.completion, Settings.of(member.completion.params)
        are_chances = self.target.mode.processed or (settings == Settings() and completion.request.leaves_scores_alone)
        return (
            -log_chances(completion, self.target) if are_chances and completion.params["temperature"] else np.empty(0)
        )

    def _is_confirmed(self, member: Audited) -> bool:
        """Logprobs that fit a temperature come from sampling at it. Untempered ones may come from greedy decoding."""
        temperature = member.completion.params["temperature"]
        return self.target.mode.processed and not member.blame and temperature < 0.5

    def conclude(self) -> Conclusion:
        facts = np.frombuffer(self._facts, FACTS)
        beginnings = np.frombuffer(self._beginnings, np.int64).reshape(-1, len(LENGTHS))
        surprises = np.frombuffer(self._surprises, np.float64).reshape(-1, len(LENGTHS))
        # Under a budget, the sample says how far the logprobs of the others can be believed.
        surprises[~np.frombuffer(self._scored, bool)] *= self._vouched / max(self._stated, 1e-9)
        search = Search(facts, _is_saved_once(facts))
        checked = int(np.count_nonzero(search.could_show(surprises[:, -1])))
        repeats = sorted(search.repeats(beginnings, surprises), key=lambda each: -each.luck)
        reason = "no prompt has several sampled rollouts that are unlikely enough for a repeat to prove anything"
        notes = [
            f"{search.seeded:,} of the rollouts state the same prompt and seed as another, so they may well repeat."
        ]
        faults = [_fault(repeats, facts["prompt"])] if repeats else []
        return Conclusion(checked, faults, reason, notes if search.seeded else [])


class Search:
    def __init__(self, facts: Any, counts: Mask) -> None:
        self._facts, self._counts = facts, counts
        self._sizes = _alike(facts["prompt"], counts)
        # One seed gives the same `n` outputs each time, so each may come as often as that request was sent.
        self._sent = np.where(facts["seed"], np.ceil(_alike(facts["seed"], counts) / facts["choices"].clip(min=1)), 1)
        self.seeded = int(np.count_nonzero(counts & (self._sent > 1)))
        self._log_factorials = np.concatenate([[0.0], np.log(np.arange(1, self._sizes.max() + 1)).cumsum()])
        self._never_by_chance = math.log(_AUDITS_A_FALSE_ALARM * len(facts))

    def could_show(self, surprises: Floats) -> Mask:
        """Whether it would be beyond chance if the whole group were this rollout."""
        draws = np.ceil(self._sizes / self._sent.clip(min=1))
        return np.asarray(self._counts & ((draws - 1) * (surprises - _SLACK).clip(min=0) > self._never_by_chance))

    def repeats(self, beginnings: Integers, surprises: Floats) -> Iterator[_Repeat]:
        """The longest first. A repeat then counts as one draw, so that it does not drag in one that begins like it."""
        left, is_repeated = self._counts.copy(), np.zeros(len(self._counts), bool)
        for column in reversed(range(len(LENGTHS))):
            nths = np.flatnonzero(left & (surprises[:, column] > _SLACK))
            nths = nths[np.argsort(beginnings[nths, column], kind="stable")]
            _, starts, counts = np.unique(beginnings[nths, column], return_index=True, return_counts=True)
            if not len(nths):
                continue
            draws = np.ceil(np.add.reduceat(1 / self._sent[nths], starts) - 1e-6).astype(np.int64)
            sizes, logs = self._sizes[nths[starts]], self._log_factorials
            surprise = np.minimum.reduceat(surprises[nths, column], starts) - _SLACK
            luck = (draws - 1) * surprise - (logs[sizes] - logs[draws] - logs[sizes - draws])
            # Noise makes the members of a group with one seed part at different tokens, and some part early.
            bars = np.where(np.logical_or.reduceat(is_repeated[nths], starts), _ENOUGH_TO_JOIN, self._never_by_chance)
            for index in np.flatnonzero(luck > bars):
                members = nths[starts[index] :][: counts[index]]
                left[members[1:]], is_repeated[members] = False, True
                tokens = min(int(LENGTHS[column]), int(self._facts["tokens"][members[0]]))
                yield _Repeat(members, int(sizes[index]), tokens, column == len(LENGTHS) - 1, float(luck[index]))


def _beginnings(member: Audited, prompt: int) -> list[int]:
    """A rollout of several turns may be one branch of a tree, and an aborted one may be saved again once it has been
    continued. Those share their beginning with another by right, so only the whole of them is compared."""
    rollout, found, key = member.rollout, [], prompt
    for first, end in zip([0, *LENGTHS.tolist()], LENGTHS.tolist(), strict=False):
        found.append(key := hash((key, *rollout.token_ids[first:end])))
    mask = rollout.loss_mask
    if rollout.finish_reason == "abort" or (mask is not None and not mask[: np.count_nonzero(mask)].all()):
        return [key] * len(found)
    return found


def _up_to_each_length(surprises: Floats) -> Floats:
    sums: Floats = np.concatenate([[0.0], surprises.cumsum()])[LENGTHS.clip(max=len(surprises))]
    return sums.clip(min=0)


def _vouched_surprise(scored: Scored) -> Floats:
    """Of each token of the output, whatever the sampler really did. No filter and no lower temperature makes a token
    likelier than it would be in a draw between it and the best token, and the best token may be certain."""
    job, scores = scored.job, scored.scores
    surprises = np.zeros(job.offsets[-1] + 1)
    # Raw scores do not show what is done to them. A bias for a few tokens leaves the order of the others alone.
    request = scored.source.request
    bias = {} if job.sampler else request.params.get("logit_bias") or {}
    unbiased = request.with_params(logit_bias=None, min_tokens=None).leaves_scores_alone
    if not (job.sampler or (unbiased and min(bias.values(), default=0) >= 0)):
        return surprises
    own = Rows.of(scores.values).firsts
    # Where the engine saw the token as likelier than the reference does, it may have been the engine's best.
    behind = (np.array(scores.best) - own - np.abs(Rows.of(job.served).firsts - own)) * (
        job.temperature if job.sampler else 1.0
    )
    shown = np.logaddexp(0, (behind - _NEAR_TIE) / job.temperature).clip(max=_MOST_SHOWN_BY_A_TOKEN)
    surprises[job.offsets] = np.where(behind > _NEAR_TIE, shown, 0) + _SHOWN_BY_NOISE * np.array(scores.untempered)
    surprises[job.offsets[np.isin(Rows.of(job.ids, int).firsts, list(map(int, bias)))]] = 0
    surprises[: request.params.get("min_tokens", 0)] = 0
    return surprises


def _alike(keys: Integers, counts: Mask) -> Integers:
    """For each, how many of those that count have its key."""
    _, which = np.unique(keys, return_inverse=True)
    return np.bincount(which, counts).astype(np.int64)[which]


def _is_saved_once(facts: Any) -> Mask:
    """False for a copy in a later file, with the same id and the very same logprobs."""
    _, firsts, which = np.unique(facts["record"], return_index=True, return_inverse=True)
    return np.asarray(facts["source"] == facts["source"][firsts][which])


def _fault(repeats: Sequence[_Repeat], prompts: Integers) -> Fault:
    first, groups = repeats[0], len({prompts[each.members[0]] for each in repeats})
    alike = (
        f"are the same {first.tokens:,} tokens" if first.is_whole else f"begin with the same {first.tokens:,} tokens"
    )
    observed = f"{len(first.members):,} of the {first.group:,} rollouts of one prompt {alike}"
    digits = int(first.luck / math.log(10))
    story = (
        f"{'one group repeats' if groups == 1 else f'{groups:,} groups repeat'} one sample, as when its members share "
        f"a seed or one reply is copied: {observed}, a chance of at most 1e-{digits}"
    )
    nths = dict.fromkeys(nth for each in repeats for nth in each.members.tolist())
    return Fault("members of a group", "repeated-sample", story, "independent draws", observed, list(nths))
