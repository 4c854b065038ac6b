"""What a saved rollout says about how its turns ended, and what only the whole file can say."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from collections.abc import Set as AbstractSet
from typing import NamedTuple

import numpy as np

from vllm_conformance.auditing.inspection import Audited
from vllm_conformance.checks.endings import stop_ids
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Completion

_REASONS = {"stop": "stop", "tool_calls": "stop", "length": "length"}
"""Any other, such as `abort`, can follow any token."""
_TOKENS_OF_A_STOP_STRING = 3
_FEWEST_LENGTHS, _FEWEST_PAST_EOS = 3, 2
_MOST_STOPS, _MOSTLY = 3, 0.75
_ROUND = (50, 64)


def turns_of(member: Audited, target: Target) -> Iterator[Completion]:
    """Each run of trained tokens, as the reply that it was. Where the file does not give a turn's finish reason or
    limit, it gets those that its tokens imply, so that the rules judge only the rest."""
    whole, tokens, mask = member.completion, member.rollout.token_ids, member.rollout.loss_mask
    edges = [0, len(tokens)] if mask is None else np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    for first, end in zip(edges[::2], edges[1::2], strict=True) if tokens else ():
        reason = _REASONS.get(whole.finish_reason) if end == len(tokens) else None
        limit = whole.params.get("max_tokens")
        # Several turns may share one limit, or each may have its own.
        if not (reason and first == 0) and limit is not None and (end - first <= limit or end < len(tokens)):
            limit = None
        reason = reason or ("stop" if tokens[end - 1] in stop_ids(whole, target) else "length")
        request = whole.request.with_params(max_tokens=limit)
        yield Completion(whole.exchange, request, 0, whole.prompt_ids, tokens[first:end], reason, None, None, None)


class _Ending(NamedTuple):
    nth: int
    prompt: int
    tokens: int
    last: tuple[int, ...]


class UnstatedLimits:
    """A file seldom has the engine's context length, and often not its stop ids and strings. They show in the way
    that many rollouts end, and a rollout that ends by one of them is not at fault."""

    def __init__(self, target: Target) -> None:
        assert target.model
        self._target, self._special = target, set(target.model.special_ids)
        self._seen_inside = np.zeros(target.model.vocab_size, bool)
        self._longest, self._caps = 0, set[int]()
        self._cut_early, self._stopped, self._stopped_at_a_cap = list[_Ending](), list[_Ending](), list[_Ending]()
        self._went_on, self._ended_at_a_stop, self._longest_output = list[_Ending](), set[int](), 0

    def read(self, member: Audited, turns: Sequence[Completion]) -> None:
        for turn in turns:
            self._seen_inside[np.array(turn.token_ids[:-1], np.int64).clip(0, len(self._seen_inside) - 1)] = True
        if not turns:
            return
        turn, prompt, count = turns[-1], len(member.rollout.prompt_ids), len(turns[-1].token_ids)
        ending = _Ending(member.nth, prompt, count, tuple(turn.token_ids[-_TOKENS_OF_A_STOP_STRING:]))
        stops, limit = stop_ids(turn, self._target), turn.params.get("max_tokens")
        self._longest = max(self._longest, prompt + count)
        self._longest_output = max(self._longest_output, count)
        if turn.token_ids[-1] in stops:
            self._ended_at_a_stop.add(count)
        may_ignore_eos = member.completion.params.keys().isdisjoint(["ignore_eos", "max_tokens", "stop_token_ids"])
        if may_ignore_eos and member.rollout.finish_reason != "stop" and not stops.isdisjoint(turn.token_ids):
            # Those that only end on an EOS are too many to keep, once it is clear that an EOS ends an output.
            self._went_on += [ending] * (len(self._ended_at_a_stop) < 2)
        if not stops.isdisjoint(turn.token_ids[:-1]) or (limit is not None and count > limit):
            return
        if turn.finish_reason == "stop":
            if turn.token_ids[-1] not in stops and not turn.request.stop_strings:
                self._stopped.append(ending)
        elif turn.token_ids[-1] in stops:
            # vLLM says `stop` for an EOS at the very limit, but a trainer may set its status by the length alone.
            self._stopped_at_a_cap += [ending] * bool(member.rollout.trainer)
        elif limit is not None and count < limit:
            self._cut_early.append(ending)
        elif member.rollout.finish_reason == "length":
            self._caps.add(count)

    def excused(self) -> Iterator[tuple[AbstractSet[int], str]]:
        """Rollouts, with what they are taken to have done."""
        full = [each for each in self._cut_early if each.prompt + each.tokens == self._longest]
        # Outputs of one prompt length end alike under any limit, so then only a round total points to the context's.
        is_round = any(self._longest % each == 0 for each in _ROUND)
        if (is_round and 2 * len(full) >= len(self._cut_early)) or len({each.prompt for each in full}) > 1:
            yield _nths(full), f"end before max_tokens, at {self._longest:,} tokens, which is taken for max_model_len"
        at_a_cap = [each for each in self._stopped_at_a_cap if each.tokens in self._caps]
        yield _nths(at_a_cap), "have a stop token as the last that their limit allows, and count as truncated"

        lengths = {each.tokens for each in self._went_on} | self._ended_at_a_stop
        went_past = [each for each in self._went_on if each.last[-1] not in self._target.eos_ids]
        if len(went_past) >= _FEWEST_PAST_EOS and lengths == {self._longest_output}:
            yield _nths(self._went_on), "go on after an EOS, and none ends early on one, which is taken for ignore_eos"

        # Outputs that have lost their EOS may end alike by chance, but not most of them.
        ids = {last: alike for last, alike in self._by_ending(1).items() if self._may_be_a_stop_id(last[0], alike)}
        strings = {
            last: alike
            for last, alike in self._by_ending(_TOKENS_OF_A_STOP_STRING).items()
            if _vary_in_length(alike) and last[-1:] not in ids
        }
        commonest = sorted((ids | strings).items(), key=lambda each: -len(each[1]))[:_MOST_STOPS]
        if sum(len(alike) for _, alike in commonest) >= _MOSTLY * len(self._stopped):
            for last, alike in commonest:
                stop = (
                    f"token {last[0]}, taken for a stop id"
                    if last in ids
                    else f"tokens {list(last)}, taken for a stop string"
                )
                yield _nths(alike), f"stop on {stop}. Give it with --sampling to have it checked"

    def _may_be_a_stop_id(self, token: int, ending_in_it: Sequence[_Ending]) -> bool:
        only_ends = 0 <= token < len(self._seen_inside) and not self._seen_inside[token]
        return only_ends and (token in self._special or _vary_in_length(ending_in_it))

    def _by_ending(self, tokens: int) -> dict[tuple[int, ...], list[_Ending]]:
        groups = defaultdict(list)
        for each in self._stopped:
            groups[each.last[-tokens:]].append(each)
        return groups


def _vary_in_length(endings: Sequence[_Ending]) -> bool:
    return len({each.tokens for each in endings}) >= _FEWEST_LENGTHS


def _nths(endings: Sequence[_Ending]) -> set[int]:
    return {each.nth for each in endings}
