"""Conversations for the routes that render them. Tools and template arguments travel in a request's `params`."""

import json
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.chat_choice import REASONING_KEYS
from vllm_conformance.wire.request import NEUTRAL, Request

Message = dict[str, Any]

# The first is in every fixed case: a combining mark, a character beyond 16 bits, and space at both ends.
_AWKWARD = [" e\u0301 \U0001f30d\n", "你好", "a\r\n\tb", "\u2028\u00a0", '"{{ x }}" <&>\\', "שלום", "1 2  3", "ﬁ"]
_texts = st.sampled_from(_AWKWARD) | st.text(st.characters(codec="utf-8"), min_size=1, max_size=6)
_usually = st.sampled_from([True, False])


def _tool(description: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "f", "description": description, "parameters": {"type": "object"}}}


@st.composite
def _user(draw: st.DrawFn) -> Message:
    text = "Go" + draw(_texts)
    in_parts = [{"type": "text", "text": each} for each in [text, *draw(st.lists(_texts, max_size=1))]]
    return {"role": "user", "content": in_parts if draw(st.booleans()) else text}


@st.composite
def _tool_round(draw: st.DrawFn, thought: Message) -> list[Message]:
    """Calls, and a result for each."""
    ids = [f"call0000{nth}" for nth in range(draw(st.integers(1, 2)))]  # Some templates demand nine characters.
    # Its spacing shows whether the arguments reach the template parsed.
    function = {"name": "f", "arguments": json.dumps({"x": draw(_texts)}, separators=(",", ":"))}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": draw(st.just("7") | _texts)} for each in ids]
    return [
        {"role": "assistant", "content": draw(st.sampled_from([None, "", "So"])), "tool_calls": calls} | thought,
        *results,
    ]


@st.composite
def _conversation(draw: st.DrawFn, tools: bool, reasoning_keys: tuple[str, ...] = REASONING_KEYS) -> Request:
    """With `tools` the simplest ends in a tool's result, and without them in a second question."""
    thought = dict.fromkeys(reasoning_keys, draw(st.just("Hm") | _texts)) if draw(_usually) else {}
    messages = [{"role": "system", "content": draw(st.just("Hi") | _texts)}] if draw(_usually) else []
    messages.append(draw(_user()))
    params: dict[str, Any] = {"max_tokens": 1}
    if tools:
        messages += draw(_tool_round(thought))
        params["tools"] = [_tool(draw(st.just("é") | _texts))]
    if not tools or draw(st.booleans()):
        messages += [{"role": "assistant", "content": "Ok" + draw(st.just("") | _texts)} | thought, draw(_user())]
    return Request("chat", params=params, messages=messages)


@st.composite
def _with_arguments(draw: st.DrawFn) -> Request:
    conversation = draw(_conversation(tools=draw(st.booleans())))
    thinks = draw(st.booleans())
    return conversation.with_params(chat_template_kwargs={"enable_thinking": thinks, "thinking": thinks})


@st.composite
def _ending_in_an_answer(draw: st.DrawFn) -> Request:
    conversation = draw(_conversation(tools=False))
    answered = replace(conversation, messages=conversation.messages[:-1])
    return answered.with_params(add_generation_prompt=False, continue_final_message=draw(_usually))


def _alone() -> st.SearchStrategy[Request]:
    """What every template takes."""
    return _user().map(lambda user: Request("chat", params={"max_tokens": 1}, messages=[user]))


def of_every_kind(target: Target) -> st.SearchStrategy[list[Request]]:
    kinds = [_alone(), _conversation(False), _conversation(True), _with_arguments(), _ending_in_an_answer()]
    return st.tuples(*kinds).map(list)


def with_either_reasoning_key(target: Target) -> st.SearchStrategy[list[Request]]:
    one_key = st.sampled_from(REASONING_KEYS[::-1]).flatmap(lambda key: _conversation(True, (key,)))
    return st.builds(lambda kinds, another: [*kinds, another], of_every_kind(target), one_key)


@st.composite
def few(draw: st.DrawFn, target: Target) -> list[Request]:
    """For the routes that cost the engine something. The last is for a template that refuses the others."""
    # It offers no tool, so that a fault in the listing of tools cannot hide one in the turn that calls them.
    history = _conversation(True).map(lambda conversation: conversation.with_params(tools=None))
    return [draw(_conversation(True) | _with_arguments()), draw(history), draw(_alone())]


def short(target: Target) -> st.SearchStrategy[list[Request]]:
    return _texts.map(lambda text: [target.chat("Go" + text).with_params(max_tokens=1)])


@st.composite
def truncated(draw: st.DrawFn, target: Target) -> list[Request]:
    said = "".join(word.text for word in draw(words(target, 8)))
    whole = target.chat("Go" + said).with_params(max_tokens=1)
    sides = [None, "right", "left"] if target.is_at_least("0.22") else [None]
    cuts = [whole.with_params(truncate_prompt_tokens=draw(st.integers(3, 8)), truncation_side=side) for side in sides]
    return [*cuts, whole.with_params(truncate_prompt_tokens=draw(st.sampled_from([100, -1, 1])))]


def with_own_template(target: Target) -> st.SearchStrategy[list[Request]]:
    """A template that writes only a few words."""
    asked = target.chat("Go").with_params(max_tokens=1)
    templates = words(target, 3).map(lambda some: "Go" + "".join(word.text for word in some))
    return templates.map(lambda text: [asked.with_params(chat_template=text)])


@st.composite
def with_sampling_params(draw: st.DrawFn, target: Target) -> list[Request]:
    """One with every parameter away from generate's default, and one with each at it, which a model's own defaults
    must not replace. None of them reaches the engine."""
    first, second, third = draw(words(target, 3))
    fraction = st.sampled_from([0.5, 0.25, 0.9, 0.05])
    logprobs = min(target.max_logprobs, 2)
    unusual = {
        "max_tokens": draw(st.integers(5, 40)),
        "min_tokens": draw(st.integers(1, 5)),
        "n": target.max_choices,
        "temperature": draw(fraction),
        "top_p": draw(fraction),
        "top_k": draw(st.integers(3, 50)),
        "min_p": draw(fraction) if target.has("min_p") else None,
        "seed": draw(st.integers(0, 2**62)),
        "presence_penalty": draw(fraction),
        "frequency_penalty": -draw(fraction),
        "repetition_penalty": 1 + draw(fraction),
        "stop": [first.text, draw(_texts)],
        "stop_token_ids": [second.id],
        "ignore_eos": True,
        "logprobs": draw(st.integers(0, logprobs)),
        "prompt_logprobs": draw(st.integers(0, logprobs)),
        "logit_bias": {str(third.id): draw(fraction)} if target.has("logit_bias") else None,
        "allowed_token_ids": [first.id, second.id, third.id],
        "bad_words": [third.text.strip()],
        "repetition_detection": {"max_pattern_size": 3, "min_pattern_size": 1, "min_count": draw(st.integers(2, 9))},
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    plain = replace(target.chat("Go"), cache_salt=f"salt-{first.id}")
    grammar = {"max_tokens": 8, "structured_outputs": {"choice": [first.text, second.text]}}
    return [plain.with_params(**params) for params in (unusual, NEUTRAL | {"max_tokens": 16}, grammar)]


def _greedy(target: Target, text: str, **params: Any) -> Request:
    scored = {"temperature": 0.0, "logprobs": min(5, target.max_logprobs), "max_tokens": 4}
    return target.chat(text).with_params(**NEUTRAL | scored | params)


def greedy(target: Target) -> st.SearchStrategy[list[Request]]:
    return _texts.map(lambda text: [_greedy(target, "Go" + text, ignore_eos=True)])


@st.composite
def forced_endings(draw: st.DrawFn, target: Target) -> list[Request]:
    """Outputs of known tokens, which end by length, at a stop id and at a stop string."""
    (word,) = draw(words(target, 1))
    forced = _greedy(target, "Go", max_tokens=draw(st.integers(3, 5)), **target.confining([word.id]))
    stopped = [forced.with_params(stop=[word.text * 2])] if target.has("stop_strings") else []
    return [forced, forced.with_params(stop_token_ids=[word.id]), *stopped]
