"""How deep rollouts can go: what the server admits, and what its measured speed fits into the time allowed."""

import math
import re
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.rescoring import paired_positions, sampled_differences, scoring_request
from vllm_conformance.contract.depth import AIMS, Depth
from vllm_conformance.contract.target import Target
from vllm_conformance.probe.reach import Identity
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

CPU_SECONDS, GPU_SECONDS = 420, 1200
"""For all the rollouts, unless the user gives a budget."""

_LEAST = Depth(context=256, output=64, group=16, crowd=16, turns=4)
_TIMED_STEPS, _LONGEST_TIMED = 24, 8192
_LONG_OUTPUTS = 3
_NOISE_SAMPLES, _SPREAD_A_MEAN = 6, 1.4
_LONG_PREFILLS = 14  # Of the whole context, by all the clauses together.
_STEPS_A_TURN, _STEPS_OF_A_SHORT_OUTPUT = 20, 32
_TOKENS_A_MEMBER, _TOKENS_IN_A_CROWD = 1000, 200
"""Prompt tokens that cost as much as one member of each group, or one request of the crowd, with its re-scoring."""
_MOST_LOGITS_AT_ONCE = 1024 * 2**18
_LARGE_VOCABULARY = 2**18


@dataclass(frozen=True)
class Pace:
    length: int
    prefill_seconds: float
    """For a prompt of that length."""
    first_step: float
    late_step: float
    """After that prompt."""

    def prefill(self, length: int) -> float:
        """Attention's share grows with the square of the length, and the rest in proportion."""
        return self.prefill_seconds * math.pow(length / self.length, 1.5 if length > self.length else 1)

    def step(self, position: float) -> float:
        return self.first_step + max(self.late_step - self.first_step, 0) * position / self.length


def probe_depth(
    server: Server, identity: Identity, target: Target, seconds: float | None, timeout: float | None
) -> Target:
    """`seconds` is the user's allowance. No batch may outlast `timeout`."""
    seconds = seconds or (CPU_SECONDS if identity.may_be_on_a_cpu else GPU_SECONDS)
    seconds = min(seconds, (timeout or math.inf) / 2)
    cache = (target.cache_blocks - 1) * target.block_size if target.cache_blocks else AIMS.room
    choices, admitted = _limits(server, identity, target)
    limits = Depth(
        context=min(AIMS.context, target.context_length),
        choices=choices,
        admitted=admitted,
        room=cache if target.has("disruption") else cache // 2,  # A fuller one would preempt other users' requests.
        noise=_noise(server, target) if target.has("prompt_logprobs") else 0.0,
        whole_rescoring=can_rescore_whole(target),
    )
    pace = _measure(server, target, min(limits.context - 2 * _TIMED_STEPS, _LONGEST_TIMED), seconds / 100)
    return replace(target, depth=affordable(limits, pace, target.block_size, seconds))


def _limits(server: Server, identity: Identity, target: Target) -> tuple[int, int]:
    """The largest `n`, and how many sequences run at once. Generate refuses an `n` above that, and names it."""
    configured = identity.setting("scheduler_config", "max_num_seqs")
    admitted = min(configured if isinstance(configured, int) else AIMS.admitted, AIMS.admitted)
    if not (target.has("n") and target.has("sampling")):
        return 1, admitted
    request = Request("generate", [target.words[0].id], NEUTRAL | {"max_tokens": 1, "n": admitted})
    exchange = server.send_alone(request).exchange
    if exchange.status == 400 and (stated := re.search(r"max_num_seqs \((\d+)\)|at most (\d+)", exchange.response)):
        return min(int(stated[1] or stated[2]), AIMS.choices), int(stated[1] or admitted)
    return min(admitted, AIMS.choices) if exchange.status == 200 else target.max_choices, admitted


def _noise(server: Server, target: Target) -> float:
    """From the mean difference, so that one flip of an MoE's router does not stand for every token."""
    length, alternatives = min(_LEAST.context, target.context_length - 2 * _TIMED_STEPS), 2 * target.shifts_scores
    params = NEUTRAL | scored(target, alternatives) | {"max_tokens": _TIMED_STEPS}
    outputs = server.complete(_NOISE_SAMPLES * [target.of_length("generate", length).with_params(**params)])
    again = server.send([scoring_request(each.prompt_ids + each.token_ids, params["logprobs"]) for each in outputs])
    pairs = [pair for both in zip(outputs, again, strict=True) for pair in paired_positions(*both)]
    return _SPREAD_A_MEAN * statistics.fmean(
        [min(abs(each), 1.0) for each in sampled_differences(pairs, target)] or [0]
    )


def can_rescore_whole(target: Target) -> bool:
    """Model runner V1 holds float32 logits for a whole prefill chunk, which a GPU may have no memory for. V2 takes
    1,024 rows at a time, but gives way to V1 unannounced, so someone else's server is not trusted to have it."""
    rows = min(target.prefill_chunk or target.context_length, target.context_length)
    few = rows * (target.model.vocab_size if target.model else _LARGE_VOCABULARY) <= _MOST_LOGITS_AT_ONCE
    has_v2 = target.has("runner_v2") and target.is_at_least("0.32") and not target.has("speculation")
    return few or (has_v2 and target.has("disruption"))


def _measure(server: Server, target: Target, longest: int, seconds: float) -> Pace:
    """Ever longer prompts, while the next is expected to take no more than `seconds`."""

    def timed(requests: Sequence[Request]) -> float:
        started = time.monotonic()
        server.send(requests)
        return time.monotonic() - started

    def step_after(request: Request) -> float:
        """The faster of two tries, since one hiccup would shorten every output."""
        batch = _LONG_OUTPUTS * [request.with_params(max_tokens=_TIMED_STEPS)]
        return min(timed(batch), timed(batch)) / _TIMED_STEPS

    def prompt_of(length: int) -> Request:
        """Just past a block's edge, so that the cache spares a repeat nearly all of it."""
        length -= (length - 1) % target.block_size if length > target.block_size else 0
        return cold(target.of_length("generate", length)).with_params(**GREEDY, max_tokens=1, ignore_eos=True)

    first_step, length = step_after(prompt_of(1)), min(_LEAST.context + 1, longest)
    while (taken := timed([request := prompt_of(length)])) * 8 < seconds and length < longest:
        length = min(4 * length, longest)
    late_step = step_after(request) if target.has("prefix_cache") else 1.5 * first_step
    return Pace(len(request.prompt), taken, first_step, late_step)


def affordable(limits: Depth, pace: Pace, block_size: int, seconds: float) -> Depth:
    """Prefill may take three tenths of the time, and groups, the crowd and turns one each. Outputs get the rest."""

    def count(each: float, least: int, most: int) -> int:
        return max(min(int(seconds / 10 / each), most), least)

    context = limits.context
    while context > _LEAST.context and _LONG_PREFILLS * pace.prefill(context) > 0.3 * seconds:
        context = 2 ** ((context - 1).bit_length() - 1)
    member, request = (pace.prefill(1) * tokens for tokens in (_TOKENS_A_MEMBER, _TOKENS_IN_A_CROWD))
    turn = _STEPS_A_TURN * pace.step(context / 2)
    group, turns = count(member, _LEAST.group, AIMS.group), count(turn, _LEAST.turns, AIMS.turns)
    # A few more than the engine admits, so that some wait and take over a slot.
    wanted = min(AIMS.crowd, limits.admitted * 5 // 4, limits.room // max(block_size, 2 * _STEPS_OF_A_SHORT_OUTPUT))
    crowd = count(request, _LEAST.crowd, wanted)
    others = _LONG_PREFILLS * pace.prefill(context) + group * member + crowd * request + turns * turn
    others += 10 * _STEPS_OF_A_SHORT_OUTPUT * pace.first_step
    waves = math.ceil(_LONG_OUTPUTS / max(limits.room // context, 1))
    token = waves * pace.step(0.6 * context)
    output = min(max(int((seconds - others) / token), _LEAST.output), AIMS.output, context)
    estimate = round(others + output * token, 1)
    return replace(limits, context=context, output=output, group=group, crowd=crowd, turns=turns, seconds=estimate)
