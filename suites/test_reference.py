"""`reference.`: the logprobs are the model's. A server that is consistently wrong also agrees with itself."""

from collections.abc import Callable

from vllm_conformance import Reference, Target, clause, expect, note
from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.reference.causes import likely_cause
from vllm_conformance.reference.figures import unexplained_kl
from vllm_conformance.reference.scored import Scored


def expect_like_the_reference(
    subject: str, sequences: list[Scored], compare: Callable[[Scored], Comparison], reference: Reference
) -> None:
    def diagnose(failing: list[int]) -> str | None:
        return likely_cause([sequences[index] for index in failing], sequences)

    expect_close(f"{subject} against the reference", list(map(compare, sequences)), reference.tolerance, diagnose)


@clause("reference.sampled", needs=["reference"])
def test_sampled_logprobs(reference: Reference, target: Target) -> None:
    """Each generated token's logprob is the one that transformers gives it, in the server's logprobs mode. With
    `--max-kl`, the rollouts' KL from the reference is at most that."""
    expect_like_the_reference("logprobs", reference.outputs, Scored.of_tokens, reference)
    if target.max_kl is not None and (rollouts := reference.summary["rollouts"]):
        worst = max(reference.outputs, key=lambda each: sum(each.of_tokens().sizes))
        expect(worst.source, where=f"{rollouts['tokens']} tokens pooled; the limit is --max-kl").at_most(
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


@clause("reference.alternatives", needs=["reference", "alternatives"])
def test_alternatives(reference: Reference) -> None:
    """The alternatives have the logprobs that transformers gives their ids, and include the model's best token."""

    def of_the_best(scored: Scored) -> Comparison:
        # No list holds a token better than the best, so only what exceeds a near-tie is a difference.
        tie = reference.tolerance.token / 2
        listing = zip(scored.scores.values, scored.scores.best, strict=True)
        return scored.comparison([[max(best - max(row) - tie, 0)] if len(row) > 2 else [] for row, best in listing])

    expect_like_the_reference("alternatives", reference.scored, Scored.of_alternatives, reference)
    raw = [each for each in reference.scored if not each.job.sampler]
    ranked = [each for each in raw if "logprob_token_ids" not in each.source.request.params]
    expect_like_the_reference("best listed token", ranked, of_the_best, reference)


@clause("reference.prompt", needs=["reference", "prompt_logprobs"])
def test_prompt_logprobs(reference: Reference) -> None:
    """Each prompt token's logprob is the one that transformers gives it."""
    expect_like_the_reference("prompt logprobs", reference.prompts, Scored.of_tokens, reference)
