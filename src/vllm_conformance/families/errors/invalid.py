"""Requests that a server has to refuse, and ones that have killed some release."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.survival import harmless
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, seeds
from vllm_conformance.strategies.tokens import long_text, real_text
from vllm_conformance.wire.request import NEUTRAL, Request

_BEYOND_ANY_VOCABULARY = 10**7
LONGEST_ID_LIST = 1024


def _first_id_outside(target: Target) -> int:
    model = target.model
    return max(model.vocab_size, model.tokenizer_size) if model else _BEYOND_ANY_VOCABULARY


def may_send_ids_outside(target: Target) -> bool:
    """Without a tokenizer, as under --tokens-only, older releases hand any id to the model, and that kills it."""
    has_tokenizer = target.has("tokenize") and target.has("stop_strings")
    return has_tokenizer or target.is_at_least("0.35") or target.has("disruption")


def _both_ways(target: Target, requests: list[Request]) -> list[Request]:
    return requests + [request.streamed() for request in requests if target.has("streams")]


def _on_each_route(target: Target) -> list[Request]:
    return [target.saying(route, target.words[:1]).with_params(**harmless(target).params) for route in target.routes]


def first_id_outside(target: Target) -> st.SearchStrategy[list[Request]]:
    return st.just([replace(harmless(target), prompt=[_first_id_outside(target)])])


@st.composite
def token_ids(draw: st.DrawFn, target: Target) -> list[Request]:
    """One bad id in each prompt: negative, fractional, just outside the vocabulary, and far outside."""
    text = draw(real_text(target, 1, 6))
    place = draw(st.integers(0, len(text)))
    bad: list[Any] = [-draw(st.integers(1, 2**40)), text[0] + draw(st.sampled_from([0.5, 0.001, 0.999]))]
    if may_send_ids_outside(target):
        # A cast to 32 bits would make the second valid.
        bad += [first + draw(st.integers(0, 1000)) for first in (_first_id_outside(target) + 1, 2**32)]
    return _both_ways(target, [replace(harmless(target), prompt=[*text[:place], each, *text[place:]]) for each in bad])


@st.composite
def prompt_lengths(draw: st.DrawFn, target: Target) -> list[Request]:
    """Empty, filling the context, and longer than it."""
    word, full = target.words[0], target.context_length
    lengths = (0, full, full + draw(st.integers(1, 1000)))
    requests = [replace(harmless(target), prompt=[word.id] * length) for length in lengths]
    chats = [target.chat(word.text * full).with_params(max_tokens=1)] if target.has("chat") else []
    return _both_ways(target, requests + chats)


@st.composite
def parameters(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each parameter just outside its range, or further."""
    by, whole = draw(st.integers(1, 500)) / 100, draw(st.integers(0, 1000))
    sign = draw(st.sampled_from([1, -1]))
    outside: list[dict[str, Any]] = [
        *({name: -by} for name in ("temperature", "top_p", "min_p")),
        *({name: 1 + by} for name in ("top_p", "min_p")),
        *({name: -whole} for name in ("max_tokens", "n")),
        *({name: -2 - whole} for name in ("top_k", "logprobs")),
        {"presence_penalty": sign * (2 + by)},
        {"frequency_penalty": -sign * (2 + by)},
        {"repetition_penalty": 0.01 - by},
        {"min_tokens": -1 - whole},
        {"min_tokens": 2 + whole},
        {"temperature": "hot"},
    ]
    requests = [request.with_params(**change) for request in _on_each_route(target) for change in outside]
    return requests[1:] + _both_ways(target, requests[:1])


def unknown_models(target: Target) -> st.SearchStrategy[list[Request]]:
    names = st.text("abz09-_/. \u00e9", max_size=12).map(lambda tail: f"no-such-model{tail}")
    return names.map(lambda name: _both_ways(target, [each.with_extra(model=name) for each in _on_each_route(target)]))


def missing_keys(target: Target) -> st.SearchStrategy[list[Request]]:
    wrong = st.text("abc123", max_size=12).map(lambda tail: f"Bearer not-the-key{tail}")
    return wrong.map(
        lambda header: [
            replace(request, headers={"Authorization": value})
            for request in _on_each_route(target)
            for value in (None, header)
        ]
    )


def missing_fields(target: Target) -> st.SearchStrategy[list[Request]]:
    generate, *chats = _on_each_route(target)
    return st.just([generate.with_extra(token_ids=None), *(chat.with_extra(messages=None) for chat in chats)])


@st.composite
def long_id_lists(draw: st.DrawFn, target: Target) -> list[Request]:
    ids = list(range(LONGEST_ID_LIST + draw(st.integers(1, 100))))
    lists: list[dict[str, Any]] = [{"allowed_token_ids": ids}, {"logit_bias": {str(each): 1.0 for each in ids}}]
    return [request.with_params(**each) for request in _on_each_route(target) for each in lists]


def stop_ids_outside(target: Target) -> st.SearchStrategy[list[Request]]:
    ids = st.integers(0, 10**6).map(lambda beyond: _first_id_outside(target) + 10**6 + beyond)
    return ids.map(lambda stop: [harmless(target).with_params(min_tokens=1, max_tokens=2, stop_token_ids=[stop])])


@st.composite
def minimums_past_the_context(draw: st.DrawFn, target: Target) -> list[Request]:
    beyond = draw(st.integers(1, 100))
    unlimited = GREEDY | {"max_tokens": None, "min_tokens": target.context_length + beyond}
    requests = [replace(harmless(target), params=unlimited)]
    # This one computes a whole context, so the fixed case has it only where it is known to matter.
    if not target.is_at_least("0.29") or draw(st.booleans()):
        nearly_full = target.of_length("generate", target.context_length - 2)
        requests.insert(0, nearly_full.with_params(**GREEDY, min_tokens=2 + beyond, max_tokens=2 + beyond))
    return requests


@st.composite
def routing_starts(draw: st.DrawFn, target: Target) -> list[Request]:
    request = replace(harmless(target), prompt=draw(real_text(target)))
    starts = [len(request.prompt), len(request.prompt) + draw(st.integers(1, 100))]
    return [request.with_params(routed_experts_prompt_start=start) for start in starts]


@st.composite
def seeded_long_prompts(draw: st.DrawFn, target: Target) -> list[Request]:
    assert target.prefill_chunk
    prompt = draw(long_text(target, target.prefill_chunk + 8, nth=5))
    return [Request("generate", prompt, NEUTRAL | {"max_tokens": 1, "seed": draw(seeds)})]


@st.composite
def scored_beside_another(draw: st.DrawFn, target: Target) -> list[Request]:
    """A prompt to score, and a request that runs meanwhile."""
    scored = replace(harmless(target), prompt=draw(real_text(target, 6))).with_params(prompt_logprobs=0)
    return [scored, harmless(target).with_params(max_tokens=min(target.context_length - 1, 1000), ignore_eos=True)]
