"""`finish.`: requests whose tokens are forced, so that where they must end is known exactly."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.endings import stop_ids, token_limit, tokens_to_a_stop_string
from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target, Word
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.streaming import can_stream
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import Request, Route

ACCEPTED_TOKENS = "vllm:spec_decode_num_accepted_tokens_total"

_OLD_DEFAULT_MAX_TOKENS = 16
_REPEATS = 10


def _forcing(target: Target, route: Route, opener: Word, token_id: int, **params: Any) -> Request:
    forced = GREEDY | target.confining([token_id]) | {"max_tokens": 6, "logprobs": 0}
    return target.saying(route, [opener]).with_params(**forced | params)


def _stopping_after(target: Target, route: Route, word: Word, stop_id: int, count: int, **params: Any) -> Request:
    """`word` while `min_tokens` masks the stop, and then the stop, which the bias favours."""
    bias = {str(word.id): OVERWHELMING_BIAS / 2, str(stop_id): OVERWHELMING_BIAS}
    delayed = {"allowed_token_ids": None, "logit_bias": bias, "min_tokens": count}
    stops = None if stop_id in target.eos_ids else [stop_id]
    return _forcing(target, route, word, word.id, **delayed | {"stop_token_ids": stops} | params)


@st.composite
def forced_eos(draw: st.DrawFn, target: Target) -> list[Request]:
    opener, other = draw(words(target, 2))
    # Stop ids of the request's own must add to the model's EOS ids, not replace them.
    return [
        _forcing(target, route, opener, eos, stop_token_ids=stops)
        for eos in target.eos_ids
        for route in target.routes
        for stops in ([None, [other.id]] if route == "generate" else [None])
    ]


@st.composite
def ignored_eos(draw: st.DrawFn, target: Target) -> list[Request]:
    opener, stop = draw(words(target, 2))
    length = draw(st.integers(3, 6))
    batch = [
        _forcing(target, route, opener, eos, max_tokens=length) for eos in target.eos_ids for route in target.routes
    ]
    batch.append(_forcing(target, "generate", opener, stop.id, stop_token_ids=[stop.id]))
    return [request.with_params(ignore_eos=True) for request in batch]


@st.composite
def forced_stop_ids(draw: st.DrawFn, target: Target) -> list[Request]:
    opener, *stops = draw(words(target, 1 + draw(st.integers(3, 5))))
    ids = [word.id for word in stops]
    batch = [_forcing(target, "generate", opener, each, stop_token_ids=ids) for each in ids]
    if target.has("chat"):
        batch.append(_forcing(target, "chat", opener, ids[-1], stop_token_ids=ids))
    if target.has("stop_strings"):
        batch.append(batch[0].with_params(stop=[opener.text]))
    # A stop id that is only in the prompt ends nothing.
    return [*batch, _forcing(target, "generate", stops[0], opener.id, stop_token_ids=ids, max_tokens=2)]


@st.composite
def immediate_stops(draw: st.DrawFn, target: Target) -> list[Request]:
    opener, stop = draw(words(target, 2))
    batch = [_forcing(target, route, opener, stop.id, stop_token_ids=[stop.id]) for route in target.routes]
    if target.has("stop_strings"):
        batch.append(_forcing(target, "generate", opener, stop.id, stop=[stop.text.strip()]))
    return batch


def _twice(target: Target, request: Request) -> Request:
    return request.with_params(temperature=1.0, n=min(2, target.max_choices))


def _spanning(word: Word, tokens: int, cut: int = 0) -> str:
    """Text that `tokens` repeats of the word complete. It has no leading space, which some tokenizers drop."""
    text = (word.text * tokens).lstrip()
    return text[: len(text) - cut]


@st.composite
def forced_stop_strings(draw: st.DrawFn, target: Target) -> list[Request]:
    opener, word, unused = draw(words(target, 3))
    tokens = draw(st.integers(2, 5))
    batch = [
        _forcing(target, route, opener, word.id, stop=[unused.text, _spanning(word, tokens, cut=1)])
        for route in target.routes
    ]
    plain = _forcing(target, "generate", opener, word.id, stop=_spanning(word, 3))
    batch += [plain.with_params(ignore_eos=True), _twice(target, plain)]
    # A stop string that is only in the prompt ends nothing.
    return [
        *batch,
        *(_forcing(target, route, opener, word.id, stop=[opener.text], max_tokens=2) for route in target.routes),
    ]


@st.composite
def stops_inside_drafts(draw: st.DrawFn, target: Target) -> list[Request]:
    """Outputs that go on as their prompts do, so that drafts are accepted. Of two ends one token apart, at most one is
    a step's last token, however long the drafts are."""
    word, stop = draw(words(target, 2))
    first, batch = draw(st.integers(2, 5)), []
    for route in target.routes:
        # A chat's prompt ends with its template, so its output has to begin before there is anything to look up.
        ends = [first + nth + (5 if route == "chat" else 0) for nth in range(2)]
        repeating = target.saying(route, [word] * _REPEATS).with_params(**_forcing(target, route, word, word.id).params)
        batch += [repeating.with_params(max_tokens=end) for end in ends]
        if target.has("stop_strings"):
            batch += [repeating.with_params(max_tokens=end + 8, stop=[_spanning(word, end, cut=1)]) for end in ends]
    for stop_id in [stop.id, *target.eos_ids] if target.has("stop_strings") else ():
        # `min_tokens` leaves only the word at first, and then `bad_words` only the stop, as the draft has it.
        params = target.confining([word.id, stop_id]) | {"min_tokens": 1, "bad_words": [word.text * 2]}
        params |= {"stop_token_ids": None if stop_id in target.eos_ids else [stop_id], "max_tokens": 8}
        batch.append(replace(batch[0], prompt=[word.id, stop_id] * _REPEATS).with_params(**params))
    return batch + [each.streamed(usage=True) for each in batch if can_stream(each, target)]


def due_after_drafts(completion: Completion, target: Target) -> tuple[int, str]:
    """The length and finish reason that are due, given the tokens that came."""
    stops = stop_ids(completion, target)
    count = next((nth for nth, each in enumerate(completion.token_ids, 1) if each in stops), None)
    count = count or tokens_to_a_stop_string(completion, target)
    return (count, "stop") if count else (token_limit(completion, target), "length")


@st.composite
def stops_on_the_last_token(draw: st.DrawFn, target: Target) -> list[Request]:
    word, stop = draw(words(target, 2))
    length = draw(st.integers(3, 5))
    batch = [_forcing(target, route, word, stop.id, stop_token_ids=[stop.id], max_tokens=1) for route in target.routes]
    batch += [_forcing(target, "generate", word, eos, max_tokens=1) for eos in target.eos_ids]
    if target.has("stop_strings"):
        batch.append(_forcing(target, "generate", stop, word.id, stop=[_spanning(word, length)], max_tokens=length))
    if target.has("logit_bias"):
        batch.append(_stopping_after(target, "generate", word, stop.id, length - 1, max_tokens=length))
    return batch


@st.composite
def delayed_stops(draw: st.DrawFn, target: Target) -> list[Request]:
    """The first request has no `min_tokens`: it shows whether the bias works."""
    word, stop = draw(words(target, 2))
    count = draw(st.integers(2, 4))
    batch = [_stopping_after(target, "generate", word, stop.id, 0)]
    batch += [_stopping_after(target, route, word, stop.id, count) for route in target.routes]
    batch.append(_twice(target, batch[1]))
    batch += [_stopping_after(target, "generate", word, eos, count) for eos in target.eos_ids]
    if target.has("stop_strings"):
        batch.append(_forcing(target, "generate", stop, word.id, stop=[_spanning(word, 1)], min_tokens=count))
    return batch


@st.composite
def long_minimums(draw: st.DrawFn, target: Target) -> list[Request]:
    word, stop = draw(words(target, 2))
    count = draw(st.integers(17, 20))
    return [_stopping_after(target, route, word, stop.id, count, max_tokens=None) for route in target.routes]


def _leaving_room(target: Target, route: Route, room: int, word: Word, max_tokens: int | None) -> Request:
    params = GREEDY | target.confining([word.id]) | {"ignore_eos": True, "max_tokens": max_tokens}
    return target.of_length(route, target.context_length - room).with_params(**params)


@st.composite
def unlimited_outputs(draw: st.DrawFn, target: Target) -> list[Request]:
    """There is room for 300 tokens at most, so only `rollout.long-outputs` finds a hidden cap above that."""
    (word,) = draw(words(target, 1))
    most = min(target.context_length // 2, target.output_cap or target.context_length)
    # Most of a KV block is computed anyway, so a long output on generate costs little more than a short one.
    rooms = {"generate": draw(st.integers(110, 300)), "chat": draw(st.integers(20, 70))}
    return [_leaving_room(target, route, min(rooms[route], most), word, None) for route in target.framed_routes]


@st.composite
def outputs_at_the_context_limit(draw: st.DrawFn, target: Target) -> list[Request]:
    """Only generate may ask for more than fits; chat before 0.32 refuses that."""
    (word,) = draw(words(target, 1))
    room, excess = draw(st.integers(1, 6)), draw(st.sampled_from([3, 0, 1, 1000]))
    batch = [_leaving_room(target, "generate", room, word, room + excess)]
    if target.chat_frame and draw(st.booleans()):  # `unlimited_outputs` takes chat to the limit in every run.
        batch.append(_leaving_room(target, "chat", room, word, room))
    return batch


def stop_reasons_of(last: int, completion: Completion, target: Target) -> list[int | None]:
    """What `stop_reason` may be if this token ended the output. EOS ids beyond the tokenizer's act as stop ids."""
    honours_eos = not completion.params.get("ignore_eos")
    if honours_eos and target.model is None and last not in target.ordinary_ids:
        return [None, last]
    if honours_eos and target.model and last == target.model.eos_id:
        return [None]
    return [last] if last in stop_ids(completion, target) else []


@symptom("omitted-max-tokens-means-16")
def _cut_at_16(reply: Reply, violation: Violation, target: Target) -> bool:
    endings = {(len(completion.token_ids), completion.finish_reason) for completion in reply.completions}
    return "max_tokens" not in reply.request.params and endings == {(_OLD_DEFAULT_MAX_TOKENS, "length")}


@symptom("min-tokens-refused")
def _min_tokens_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    params = reply.request.params
    return (
        "max_tokens" not in params
        and params.get("min_tokens", 0) > _OLD_DEFAULT_MAX_TOKENS
        and reply.exchange.status == 400
        and f"max_tokens={_OLD_DEFAULT_MAX_TOKENS}" in reply.exchange.response
    )


@symptom("speculation-runs-past-stop-string")
def _runs_past_stop_string(reply: Reply, violation: Violation, target: Target) -> bool:
    speculative = not target.has("logit_bias")
    stopped = all(completion.finish_reason == "stop" for completion in reply.completions)
    return speculative and stopped and bool(reply.request.stop_strings) and violation.observed > violation.expected
