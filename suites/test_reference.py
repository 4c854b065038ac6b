"""`reference.`: the logprobs are the model's. A server that is consistently wrong also agrees with itself."""

from dataclasses import replace

import numpy as np

from vllm_conformance import Reference, Target, clause, expect, note
from vllm_conformance.checks.closeness import Comparison
from vllm_conformance.checks.rows import Rows
from vllm_conformance.reference.figures import unexplained_kl
from vllm_conformance.reference.left_out import note_left_out
from vllm_conformance.reference.scored import Scored


@clause(
    "reference.sampled",
    needs=["reference"],
    harm="silent",
    effect="logprobs differ from those that transformers computes for the same tokens",
)
def test_sampled_logprobs(reference: Reference, target: Target) -> None:
    """Each generated token's logprob is the one that transformers computes for it, in the server's logprobs mode. With
    `--max-kl`, the KL divergence between the server and transformers is at most that value."""
    note_left_out(reference.summary)
    reference.of_outputs.expect("logprobs against the reference")
    if target.max_kl is not None and (rollouts := reference.summary["rollouts"]):
        worst = max(reference.outputs, key=lambda each: each.of_tokens().track.sizes.sum())
        where = f"{rollouts['tokens']} tokens pooled; the limit is --max-kl"
        expect(worst.source, where=where, cause=reference.of_outputs.cause).at_most(
            "KL from the reference", observed=unexplained_kl(reference.scored), limit=target.max_kl
        )
    if target.precision.quantised:
        note(
            f"The server has {target.precision.quantised}, so it is held only to an estimate of what "
            f"{target.precision} can explain: a mean difference of {reference.tolerance.mean:.2g}. A drift within that "
            "passes; --max-kl sets a limit of your own."
        )
    elif reference.summary["rounding"]["estimated"]:
        note("Float32 was not to be had, so what rounding can explain was estimated, not measured.")


@clause(
    "reference.alternatives",
    needs=["reference", "alternatives"],
    harm="silent",
    effect="the top logprobs differ from those that transformers computes",
)
def test_alternatives(reference: Reference) -> None:
    """The alternatives have the logprobs that transformers gives their ids, and include the model's best token."""

    def of_the_best(scored: Scored) -> Comparison:
        # No list holds a token better than the best, so only what exceeds a near-tie is a difference.
        listed = Rows.of(scored.scores.values)
        missed = np.array(scored.scores.best) - listed.reduced(np.maximum) - reference.tolerance.token / 2
        return scored.comparison(listed.heads().holding(missed.clip(min=0)).only(listed.lengths > 2))

    reference.of_alternatives.expect("alternatives against the reference")
    raw = [each for each in reference.of_alternatives.sequences if not each.job.sampler]
    ranked = [each for each in raw if "logprob_token_ids" not in each.source.request.params]
    best = replace(reference.of_alternatives, sequences=ranked, comparisons=list(map(of_the_best, ranked)))
    best.expect("best listed token against the reference")


@clause(
    "reference.prompt",
    needs=["reference", "prompt_logprobs"],
    harm="silent",
    effect="prompt logprobs differ from those that transformers computes",
)
def test_prompt_logprobs(reference: Reference) -> None:
    """Each prompt token's logprob is the one that transformers gives it."""
    reference.of_prompts.expect("prompt logprobs against the reference")
