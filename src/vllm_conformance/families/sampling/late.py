"""Whether the penalties still count a token from long ago, and count a frequent one in full.

The outputs have 144 tokens, or up to 1,000 in the deep and nightly profiles, so a penalty whose window is longer is not
found. Without `logit_bias`, as under speculative decoding, only free greedy outputs are checked.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.rescoring import paired_positions, scoring_request
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target
from vllm_conformance.families.sampling import contests
from vllm_conformance.families.sampling.doubts import Claim, Doubts, case_threshold
from vllm_conformance.families.sampling.paths import settle
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.wire.completion import Completion, Position
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

_LENGTH, _LONGEST = 144, 1000
_HANDICAP = 36.0
_SECOND_BIAS = 72.0
"""Unpenalised it beats a halved `OVERWHELMING_BIAS`, and halved it does not, by far more than a model's own gap."""
_AGES = (0, 16, 64, 256)
_MOST_OUTPUTS, _AT_ONCE = 32, 4


@st.composite
def long_outputs(draw: st.DrawFn, target: Target) -> list[Request]:
    """A free output under the presence penalty, a forced one for repetition, and a contest for frequency."""
    # Only a run with rollouts has measured how long an output it has time for.
    fixed = _LONGEST if target.depth.seconds and target.depth.output >= _LONGEST else _LENGTH
    length = min(draw(st.integers(_LENGTH, _LONGEST)) if target.nightly else fixed, target.context_length // 2)
    base = GREEDY | {"max_tokens": length, "ignore_eos": True}
    free = Request("generate", draw(real_text(target)), base | scored(target, 8))
    if not target.has("logit_bias"):
        return [free.with_params(presence_penalty=2.0), free.with_params(frequency_penalty=1.0)]
    once, filler, never = (word.id for word in draw(words(target, 3)))
    biases = {str(once): _SECOND_BIAS, str(filler): OVERWHELMING_BIAS, str(never): _SECOND_BIAS}
    forced = Request("generate", [never, filler], base | {"repetition_penalty": 2.0, "logit_bias": biases})
    frequency = {"frequency_penalty": min(round(_HANDICAP / length, 3), 2.0)}
    contest = draw(contests.trials(target, "generate", (1,), length, frequency, OVERWHELMING_BIAS - _HANDICAP))
    return [free.with_params(presence_penalty=2.0), forced, *contest * target.has("prompt_logprobs")]


def expect_lasting_penalties(server: Server, target: Target, case: Sequence[Request]) -> None:
    doubts = Doubts(case_threshold(server))
    contest = [request for request in case if "min_tokens" in request.params]
    others = [request for request in case if request not in contest]
    with server.begin(others) as flight:  # They share the contest's steps.
        if contest:
            contests.expect_handicap(server, target, contest, "wrong picks late in an output", contests.due_bouts)
        outputs = [reply.only for reply in flight.land() if reply.only]
    for output in outputs:
        if "logit_bias" in output.params:
            _expect_no_return(output)
    free = [output for output in outputs if "logit_bias" not in output.params]
    if not target.mode.processed and all(position.by_token for each in free for position in each.positions):
        for output in free:
            _expect_the_best_after_the_penalties(output, target)
    elif target.has("prompt_logprobs"):
        weigh = partial(_weigh_against_another_pass, server, target, doubts)
        weigh(free)
        if doubts.worth_more(_MOST_OUTPUTS):
            more = [each.request for each in free] * _AT_ONCE
            settle(server, target, more, doubts, weigh, _MOST_OUTPUTS // _AT_ONCE, afresh=True)
        else:
            doubts.report()


def _expect_no_return(output: Completion) -> None:
    """One word comes once and another is in the prompt. If the start is wrong, the penalty's own clause says so."""
    once, filler, _ = output.request.favoured_ids
    if output.token_ids[:3] == [once, filler, filler]:
        index = next((index for index, each in enumerate(output.token_ids) if index and each != filler), 1)
        expect(output, where=f"position {index}", cause="the repetition penalty forgets old tokens").equal(
            "token picked under repetition_penalty", observed=output.token_ids[index], expected=filler
        )


def _penalised(output: Completion, positions: Sequence[Position]) -> Iterator[tuple[int, dict[int, float], int, int]]:
    """Where the model's favourite is in the output already: the index, the scores after the penalties, that token, and
    how many steps ago it last came."""
    params: dict[str, Any] = output.params
    counts: Counter[int] = Counter()
    last: dict[int, int] = {}
    for index, (token_id, position) in enumerate(zip(output.token_ids, positions, strict=False)):
        raw = position.by_token or {}
        if token_id in raw and (favourite := max(raw, key=raw.__getitem__)) in last:
            scores = {
                each: score - params["frequency_penalty"] * counts[each] - params["presence_penalty"] * (each in last)
                for each, score in raw.items()
            }
            yield index, scores, favourite, index - last[favourite]
        counts[token_id] += 1
        last[token_id] = index


def _expect_the_best_after_the_penalties(output: Completion, target: Target) -> None:
    for index, scores, _, age in _penalised(output, output.positions):
        expect(output, where=f"position {index}, where the model's favourite last came {age} steps ago").at_least(
            "greedy token's score after the penalties",
            observed=scores[output.token_ids[index]],
            limit=max(scores.values()),
            slack=target.tolerance.slack,
        )


def _weigh_against_another_pass(server: Server, target: Target, doubts: Doubts, outputs: list[Completion]) -> None:
    """Processed scores have the penalty in them already, right or wrong."""
    requests = [scoring_request(each.prompt_ids + each.token_ids, each.params["logprobs"]) for each in outputs]
    clear = target.tolerance.widening * target.tolerance.token
    for output, again in zip(outputs, server.send(requests), strict=True):
        for index, scores, favourite, age in _penalised(output, [each for _, each in paired_positions(output, again)]):
            if max(scores.values()) - scores[favourite] > clear:
                least = max(each for each in _AGES if each <= age)
                claim = Claim("picks of a token that its penalty rules out", f"it last came {least} or more steps ago")
                doubts[claim].mostly(output, output.token_ids[index] == favourite, 0.2)
