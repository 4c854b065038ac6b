"""The reference pass over a run's recording."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_conformance.checks.agreement import rule_on_mean, rule_on_sequence
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.figures import figures
from vllm_conformance.reference.jobs import REPLAYABLE
from vllm_conformance.reference.launch import NOT_INSTALLED, is_installed, run_worker
from vllm_conformance.reference.scored import Scored, questions, with_scores
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.completion import Completion, Reply


@dataclass(frozen=True)
class Reference:
    """The run's logprobs beside those of transformers. A rule that takes it says `needs=["reference"]`.

    Each sequence has its `source`, for `expect`, and `differences()`: the server's logprob minus the reference's at
    each position, first for the token that came and then for its alternatives.
    """

    scored: list[Scored]
    tolerance: Tolerance
    replay_tolerance: Tolerance
    summary: dict[str, Any]

    @property
    def outputs(self) -> list[Scored]:
        """The sequences whose source is a `Completion`."""
        return [each for each in self.scored if isinstance(each.source, Completion)]

    @property
    def prompts(self) -> list[Scored]:
        """The sequences whose source is a `Reply` with prompt logprobs."""
        return [each for each in self.scored if isinstance(each.source, Reply)]


def absent_features(model: ModelFacts | None, device: str) -> dict[str, str]:
    if model is None:
        return {"reference": "there are no weights to compare with; give --model"}
    absent = {}
    if device == "off":
        absent["reference"] = "--reference is off; vllm-conformance score RUN makes the comparison later"
    elif device == "auto" and not is_installed():
        absent["reference"] = NOT_INSTALLED
    if model.moe and model.model_type not in REPLAYABLE:
        absent["routing_replay"] = f"routing can be replayed in {' and '.join(REPLAYABLE)}, not {model.model_type}"
    return absent


def reference_pass(
    replies: Iterable[Reply], target: Target, entry: ModelEntry, device: str, dtype: str, say: Callable[[str], None]
) -> Reference:
    assert target.model
    started = time.monotonic()
    asked = list(questions(replies, target))
    tokens = sum(len(each.positions) for each in asked)
    say(f"Scoring {tokens} tokens with transformers")
    jobs = [each.job for each in asked]
    summary, scores = run_worker(entry, jobs, device=device, dtype=dtype, vocab_size=target.model.vocab_size, say=say)
    scored = list(with_scores(asked, scores))
    own, replayed = (
        Tolerance.for_reference(target.tolerance.noise, summary["dtype"], moe, entry.tolerance)
        for moe in (target.model.moe, False)
    )
    summary |= {"tokens": tokens, "seconds": round(time.monotonic() - started, 1), "tolerance": vars(own)}
    summary["tolerance_used"] = {
        "own_routing": _most_used(scored, own, False),
        "replayed": _most_used(scored, replayed, True),
    }
    return Reference(scored, own, replayed, summary | figures(scored))


def _most_used(scored: Sequence[Scored], tolerance: Tolerance, replayed: bool) -> dict[str, float]:
    """How near the run came to each limit, as a share of it: the figures to calibrate a tolerance with."""
    kinds = [
        [each.of_tokens(replayed) for each in scored],
        [] if replayed else [each.of_alternatives() for each in scored],
    ]
    comparisons = [each for kind in kinds for each in kind]
    sequences = [ruling.share for each in comparisons if (ruling := rule_on_sequence(each.sizes, tolerance))]
    means = [rule_on_mean([size for each in kind for size in each.sizes], tolerance) for kind in kinds]
    largest = max((abs(difference) for each in comparisons for row in each.rows for difference in row), default=0.0)
    return {
        "sequence": round(max(sequences, default=0.0), 3),
        "mean": round(max((ruling.share for ruling in means if ruling), default=0.0), 3),
        "largest_difference": round(largest, 3),
    }
