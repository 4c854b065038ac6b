"""Prompts that hit the prefix cache, or take more than one prefill step."""

from hypothesis import strategies as st

from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.tokens import long_text, words
from vllm_conformance.wire.request import Request

_LARGEST_SCORED_CHUNK = 1024


def greedy_probe(target: Target, prompt: list[int], max_tokens: int = 12) -> Request:
    params = GREEDY | scored(target, 5) | {"max_tokens": max_tokens}
    # On an MoE two greedy outputs may part without any fault, which ends the comparison. Forced outputs never part.
    if not target.tolerance.single_tokens_count and target.has("logit_bias"):
        params["logit_bias"] = {str(target.words[0].id): OVERWHELMING_BIAS}
    return Request("generate", prompt, params)


def cacheable_length(target: Target) -> int:
    """Whole blocks to hit, and a few tokens more."""
    return max(target.block_size, 64 // target.block_size * target.block_size) + 3


def cacheable(target: Target) -> st.SearchStrategy[list[Request]]:
    return long_text(target, cacheable_length(target)).map(lambda prompt: [greedy_probe(target, prompt)])


@st.composite
def long_prompts(draw: st.DrawFn, target: Target) -> list[Request]:
    """Two prompts that need more than one prefill step, and differ only in their first tokens.

    On a noisy server their logprobs differ even if those tokens are lost, so there only the reference finds that.
    """
    assert target.prefill_chunk
    room = target.context_length - target.prefill_chunk - 8
    prompt = draw(long_text(target, target.prefill_chunk + draw(st.integers(min(8, room), min(40, room))), nth=2))
    other_start = [word.id for word in draw(words(target, 4))]
    # Prompt logprobs take full-vocabulary logits for a whole chunk, which a GPU server may have no memory for.
    scored_prompt = 0 if target.prefill_chunk <= _LARGEST_SCORED_CHUNK else None
    return [
        greedy_probe(target, prompt, 8).with_params(prompt_logprobs=scored_prompt),
        greedy_probe(target, other_start + prompt[4:], 8),
    ]
