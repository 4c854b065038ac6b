"""Scores an output again, as part of a prompt."""

from collections.abc import Sequence
from itertools import starmap

from vllm_conformance.checks.agreement import mass_difference, prompt_comparison, weighed_difference
from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.wire.completion import Completion, Position, Reply
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server


def scoring_request(token_ids: list[int], alternatives: int) -> Request:
    return Request("generate", token_ids, GREEDY | {"max_tokens": 1, "prompt_logprobs": alternatives})


def paired_positions(completion: Completion, rescored: Reply) -> list[tuple[Position, Position]]:
    again = rescored.prompt_positions[len(completion.prompt_ids) - 1 :]
    return list(zip(completion.positions, again, strict=False))


def expect_rescored(server: Server, target: Target, outputs: Sequence[Completion]) -> None:
    """The outputs must have been drawn with neutral settings, unless the server's scores are raw."""
    outputs = [each for each in outputs if each.positions and each.prompt_ids]
    if target.shifts_scores:
        outputs = [each for each in outputs if len(each.positions[0].alternatives) > 1]
    count = min(20, target.max_logprobs)
    rescored = server.send([scoring_request(each.prompt_ids + each.token_ids, count) for each in outputs])
    pairs = [(output, again, paired_positions(output, again)) for output, again in zip(outputs, rescored, strict=True)]
    for subject, differences in [("logprobs", sampled_differences), ("alternatives", alternative_differences)]:
        comparisons = [
            Comparison(output, again, [[each] for each in differences(positions, target)])
            for output, again, positions in pairs
        ]
        if not expect_close(f"rescored {subject}", comparisons, target.tolerance):
            return
    prompts = [prompt_comparison(server.dialect.read(output.exchange), again) for output, again, _ in pairs]
    if expect_close("rescored prompt logprobs", prompts, target.tolerance) and not target.shifts_scores:
        masses = [Comparison(output, again, list(starmap(mass_difference, both))) for output, again, both in pairs]
        expect_close("rescored probability mass", masses, target.tolerance)


def sampled_differences(pairs: list[tuple[Position, Position]], target: Target) -> list[float]:
    return [
        weighed_difference(first.own.logprob - _offset(first, again, target), again.own.logprob)
        for first, again in pairs
    ]


def alternative_differences(pairs: list[tuple[Position, Position]], target: Target) -> list[float]:
    """At each position, for the best alternative that was not sampled."""
    differences = []
    for first, again in pairs:
        listed = again.by_token
        if first.by_token is None or listed is None or len(first.alternatives) < 2:
            return []
        runner_up = first.alternatives[1]
        value = runner_up.logprob - _offset(first, again, target)
        # A token that the second list lacks scores no more than the last of its best.
        ceiling = again.best_first[max(len(again.alternatives) - 2, 0)]
        differences.append(weighed_difference(value, listed.get(runner_up.token_id or 0, min(value, ceiling))))
    return differences


def _offset(first: Position, again: Position, target: Target) -> float:
    """Before 0.26, prompts get logprobs even in a logits mode; only distances from the best can be compared."""
    return first.best_first[0] - again.best_first[0] if target.shifts_scores and first.alternatives else 0.0
