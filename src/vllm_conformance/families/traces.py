"""Requests that replay a trace, and their neighbours."""

from dataclasses import replace

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.tokens import highest_id, long_text, real_text, words
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.traces import TRACE

_LONGEST = 48


@st.composite
def _replay(draw: st.DrawFn, target: Target, nth: int, shortest: int = 8) -> Request:
    """Prose that goes on from its prompt, under neutral settings."""
    text = draw(long_text(target, 5 + draw(st.integers(shortest, _LONGEST)), nth))
    return Request("generate", text[:5], NEUTRAL | scored(target, 5) | {TRACE: text[5:], "max_tokens": len(text) - 5})


@st.composite
def overruling(draw: st.DrawFn, target: Target) -> list[Request]:
    """Traces against everything else that picks a token or ends an output."""
    plain, other = (draw(_replay(target, nth)).with_params(ignore_eos=None) for nth in range(2))
    trace, (stop, forced) = plain.params[TRACE], draw(words(target, 2))
    with_stops = {TRACE: [trace[0], *target.eos_ids, stop.id, 0, highest_id(target), stop.id], "max_tokens": _LONGEST}
    batch = [
        plain.with_params(max_tokens=len(trace) + 5),
        plain.with_params(max_tokens=None, logprobs=None),
        other.with_params(max_tokens=draw(st.integers(3, 7)), temperature=0.0),
        other.with_params(top_k=2, top_p=0.5, **target.confining([forced.id])),
        plain.with_params(**with_stops, stop_token_ids=[stop.id], stop=[stop.text] * target.has("stop_strings")),
    ]
    batch += [other.streamed(usage=True)] * target.has("streams")
    if target.has("chunked_prefill") and target.prefill_chunk:  # Its first step draws no token.
        prompt = draw(long_text(target, target.prefill_chunk + 8, nth=6))
        batch.append(replace(plain, prompt=prompt).with_params(max_tokens=4))
    return batch


def neutral(target: Target) -> st.SearchStrategy[list[Request]]:
    """With the settings under which raw and processed logprobs are the same."""
    return st.tuples(*(_replay(target, nth, 12) for nth in range(3))).map(list)


@st.composite
def with_neighbours(draw: st.DrawFn, target: Target) -> list[Request]:
    """The traces come first and last longer. Each neighbour is forced to a word of its own, or greedy."""
    replays = [draw(_replay(target, nth, 16)).with_params(logprobs=None) for nth in range(4)]
    prompts = [draw(real_text(target, nth=4 + nth)) for nth in range(4)]
    plain = [Request("generate", prompt, GREEDY | {"max_tokens": 6, "ignore_eos": True}) for prompt in prompts]
    forced = [
        each.with_params(**target.confining([word.id]))
        for each, word in zip(plain, draw(words(target, 2)), strict=False)
    ]
    return replays + forced + [each.with_params(**scored(target, 5)) for each in plain[2:]]
