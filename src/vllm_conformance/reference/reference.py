"""The reference pass over a run's recording."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from vllm_conformance.checks.closeness import Comparison, pooled_rulings, sequence_rulings
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.draws import Draws, draw_jobs, draws_of, free_samples
from vllm_conformance.reference.figures import figures
from vllm_conformance.reference.jobs import REPLAYABLE
from vllm_conformance.reference.launch import NOT_INSTALLED, is_installed, run_worker
from vllm_conformance.reference.scored import Scored, questions, with_scores
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.completion import Completion, Reply, completions_of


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
    draws: list[Draws] = field(default_factory=list)
    """Where the tokens of unfiltered, unpenalised samples lie in the model's distribution."""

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
    replies = list(replies)
    asked = list(questions(replies, target))
    tokens = sum(len(each.positions) for each in asked)
    say(f"Scoring {tokens} tokens with transformers")
    known = (each for each in completions_of(replies) if each.prompt_ids and each.token_ids)
    samples = list(
        free_samples(each for each in known if max(each.prompt_ids + each.token_ids) < target.model.vocab_size)
    )
    jobs = [*(each.job for each in asked), *draw_jobs(samples)]
    size, precision, noise = target.model.vocab_size, str(target.precision), target.tolerance.noise
    summary, scores = run_worker(entry, jobs, device=device, dtype=dtype, vocab_size=size, say=say, precision=precision)
    scored = list(with_scores(asked, scores[: len(asked)], noise))
    draws = list(map(draws_of, samples, jobs[len(asked) :], scores[len(asked) :]))
    outputs = [each for each in scored if isinstance(each.source, Completion)]
    tokens_of = {routing: [each.of_tokens(routing) for each in outputs] for routing in (False, True)}
    explained = {routing: [size for each in found for size in each.explained] for routing, found in tokens_of.items()}
    own, replayed = (
        Tolerance.for_reference(noise, summary["dtype"], moe, entry.tolerance).fitted(explained[routing])
        for moe, routing in ((target.model.moe, False), (False, True))
    )
    prompts = [each.of_tokens() for each in scored if isinstance(each.source, Reply)]
    summary |= {"tokens": tokens, "seconds": round(time.monotonic() - started, 1), "tolerance": asdict(own)}
    summary["rounding"]["mean_abs_diff"] = round(statistics.fmean(explained[False] or [0.0]), 6)
    summary["tolerance_used"] = {
        "own_routing": _most_used([tokens_of[False], prompts, [each.of_alternatives() for each in scored]], own),
        "replayed": _most_used([tokens_of[True]], replayed),
    }
    return Reference(scored, own, replayed, summary | figures(scored), draws)


def _most_used(kinds: Sequence[Sequence[Comparison]], tolerance: Tolerance) -> dict[str, float]:
    """How near the run came to each limit, as a share of it."""
    used = dict.fromkeys(("token", "sequence", "mean", "bias"), 0.0)
    for kind in kinds:
        pooled = (ruling for ruling, _ in pooled_rulings(kind, tolerance))
        for ruling in (*sequence_rulings(kind, tolerance).values(), *pooled):
            used[ruling.limit] = max(used[ruling.limit], ruling.share)
    differences = (abs(difference) for kind in kinds for each in kind for row in each.rows for difference in row)
    return {
        name: round(share, 3) for name, share in (used | {"largest_difference": max(differences, default=0)}).items()
    }
