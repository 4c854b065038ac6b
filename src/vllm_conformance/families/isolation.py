"""`isolation.`: requests whose answers are compared across loads, cache states and batches."""

from dataclasses import replace

from hypothesis import strategies as st

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, sampling_params, scored
from vllm_conformance.strategies.prefixes import cacheable_length, greedy_probe
from vllm_conformance.strategies.texts import counted_chosen_ids, text_batch
from vllm_conformance.strategies.tokens import long_text, real_text, words
from vllm_conformance.wire.completion import MASKED, Reply
from vllm_conformance.wire.request import NEUTRAL, Request, Route

IN_FLIGHT = 32
NIGHTLY_IN_FLIGHT = 128
PROBES = 5
MOST_ENGINES = 8


@st.composite
def probes_and_crowd(draw: st.DrawFn, target: Target) -> list[Request]:
    """`PROBES` greedy requests, then unlike ones that make up a batch of `IN_FLIGHT` more."""
    routes: list[Route] = [*["generate"] * (PROBES - 1), target.routes[-1]]  # type: ignore[list-item]
    batch = draw(text_batch(target, routes, GREEDY | scored(target, 20) | {"max_tokens": 6}))
    batch[:2] = [probe.with_params(prompt_logprobs=0) for probe in batch[:2]]
    features = [(), ("top_k", "logprobs"), ("frequency_penalty",), ("logit_bias", "logprobs"), ("top_p", "seed")]
    for nth in range(IN_FLIGHT):
        params = draw(sampling_params(target, "generate", features[nth % len(features)], lengths=(2 + nth % 6, 10)))
        prompt = draw(real_text(target, 1 + nth % 3, 6, nth))
        batch.append(Request("generate", prompt, params).with_params(n=None, structured_outputs=None, ignore_eos=True))
    # More draws would exceed what Hypothesis allows one case, so the larger crowd repeats these on other prompts.
    for nth in range(IN_FLIGHT, NIGHTLY_IN_FLIGHT if target.nightly else 0):
        like = batch[PROBES + nth % IN_FLIGHT]
        batch.append(
            replace(like, prompt=[target.text_ids[nth % len(target.text_ids)], *like.prompt]).with_params(seed=None)
        )
    return batch


@st.composite
def each_its_own_token(draw: st.DrawFn, target: Target) -> list[Request]:
    cast = draw(words(target, 16))
    return [
        Request("generate", [word.id], NEUTRAL | target.confining([word.id]) | {"max_tokens": 1 + nth % 3})
        for nth, word in enumerate(cast)
    ]


@st.composite
def shared_prefixes(draw: st.DrawFn, target: Target) -> list[Request]:
    """The first request leaves the prefix in the cache for the others, whose tails differ."""
    prefix = target.of_length("generate", cacheable_length(target)).prompt
    tails = [draw(real_text(target, 2, 6, nth)) for nth in range(3)]
    return [greedy_probe(target, prefix + tail, 1 if nth == 0 else 12) for nth, tail in enumerate(tails)]


@st.composite
def outgrowing_the_cache(draw: st.DrawFn, target: Target) -> list[Request]:
    """Prompts that together just fit the KV cache, with outputs that each need more blocks."""
    assert target.cache_blocks
    usable = target.cache_blocks - 1
    blocks_each = min(max(usable // 8, 1), 8)
    prompts = [draw(long_text(target, blocks_each * target.block_size - 4, nth)) for nth in range(2)]
    return [
        greedy_probe(target, prompts[nth % 2], 64 if target.block_size <= 32 else 16)
        for nth in range(usable // blocks_each)
    ]


@st.composite
def repetitive_prompts(draw: st.DrawFn, target: Target) -> list[Request]:
    """Text that repeats, so that there is something to draft. One output is forced, so that drafts are accepted."""
    batch = [greedy_probe(target, draw(real_text(target, 6, 10, nth)) * 3) for nth in range(3)]
    (word,) = draw(words(target, 1))
    return [
        *batch,
        greedy_probe(target, batch[0].prompt[:6] + [word.id] * 4).with_params(**target.confining([word.id])),
    ]


@st.composite
def beside_chosen_ids(draw: st.DrawFn, target: Target) -> list[Request]:
    """Long enough for the two to share several steps."""
    chooser = draw(counted_chosen_ids(target))[0].with_params(max_tokens=8)
    return [chooser, *draw(text_batch(target, ["generate"], GREEDY | scored(target, 4) | {"max_tokens": 8}))]


@st.composite
def beside_masks(draw: st.DrawFn, target: Target) -> list[Request]:
    """A free request and a confined one that outlasts it. Its word is in no prompt, so nothing else suggests it."""
    opener, word = draw(words(target, 2))
    free = target.saying("generate", [opener]).with_params(
        **NEUTRAL | scored(target, 5) | {"temperature": 2.0, "max_tokens": 4}
    )
    return [free, free.with_params(allowed_token_ids=[word.id], max_tokens=8)]


@symptom("chosen-ids-spoil-neighbours")
def _alternatives_replaced_by_padding(reply: Reply, violation: Violation, target: Target) -> bool:
    positions = [position for completion in reply.completions for position in completion.positions]
    short = [position for position in positions if len(position.alternatives) < reply.request.params["logprobs"]]
    # The padding is token 0 at minus infinity, so it merges with a sampled token 0.
    return bool(short) and all(position.best_first[1:] == [MASKED] or position.own.token_id == 0 for position in short)


@symptom("allowed-ids-leak")
def _confined_by_a_neighbour(reply: Reply, violation: Violation, target: Target) -> bool:
    allowed = target.dialect.read(violation.exchanges[-1]).request.params["allowed_token_ids"]
    return set(violation.observed) <= set(allowed)
