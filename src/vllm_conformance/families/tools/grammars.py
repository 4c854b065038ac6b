"""`tools.grammar`: grammars that no model follows by chance, and whether an output keeps to one.

Under a reasoning parser a grammar acts only once the reasoning has ended. So it is tried with thinking off, after a
forced reasoning of one word, and after ids that are no chat.

In a case, a request with `messages` on generate or completions stands for that chat's prompt ids, and one with the
parameter `reasoning` for a chat that first reasons with that word.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, permutations
from typing import Any

import regex
from hypothesis import strategies as st

from vllm_conformance.checks.steering import Steering, UnsteerableError, thinking
from vllm_conformance.contract.expect import expect, left_unjudged, not_applicable, note
from vllm_conformance.contract.target import CHAT_OPENING, OVERWHELMING_BIAS, Target
from vllm_conformance.families.tools.calls import PART_OF_A_CHARACTER, sound
from vllm_conformance.strategies.parameters import GREEDY, sampling_params
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.chat_choice import chat_choices
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.request import Request, Route

WAITS_FOR_REASONING = (
    "under a reasoning parser, the grammar waits for the end of a reasoning that this prompt never began"
)

# None needs a second backend: an engine keeps the first that it is asked for, and may die of a request for another.
_CHOICES = (["up", "down"], ["a b", "a c", "a"], ["é!", '"q"', "\\"], ["only"])
_REGEXES = ("[a-f]{2}-[0-9]{3}", "(xy|z){3,5}Q", "[0-9]+\\.[0-9]{2}", "[A-C] [a-z ]{2,9}!")
_PROPERTIES: tuple[dict[str, Any], ...] = (
    {"k": {"enum": ["up", "no"]}, "b": {"type": "boolean"}},
    {"n": {"type": "integer", "minimum": 3, "maximum": 7}},
    {"l": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}},
)
_ROOM = {"choice": 8, "regex": 16, "json": 24}
_CUT = 3
_ENDS_EARLY = ("stop", "repetition_detection", "prompt_logprobs")


def _schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


@st.composite
def under_grammars(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each kind of grammar on each route, whole or streamed in turn. Then one that is cut, one that is sampled, one
    after a prompt that is no chat, and one after reasoning."""
    grammars: list[dict[str, Any]] = [
        {"choice": draw(st.sampled_from(_CHOICES))},
        {"regex": draw(st.sampled_from(_REGEXES))},
        {"json": _schema(draw(st.sampled_from(_PROPERTIES)))},
    ]
    word, *said = draw(words(target, draw(st.integers(3, 6))))
    routes: list[Route] = [*target.routes, "completions"] if target.has("completions") else target.routes
    chat = target.chat(CHAT_OPENING + "".join(each.text for each in said))
    streams = cycle([False, True] if draw(st.booleans()) else [True, False])
    batch = []

    def add(request: Request, grammar: dict[str, Any], **params: Any) -> None:
        room = {"max_tokens": _ROOM[next(iter(grammar))]}
        request = request.with_params(**GREEDY | room | params | {"structured_outputs": grammar})
        # A streamed generate request with several choices may break off.
        streamed = next(streams) and target.has("streams") and params.get("n", 1) == 1
        batch.append(request.streamed() if streamed else request)

    for nth, route in enumerate(routes):
        bare = Request(route, [each.id for each in said])
        asking = chat if route == "chat" else replace(bare, messages=chat.messages if target.has("chat") else [])
        for grammar in grammars:
            add(asking, grammar)
        add(asking, grammars[1 + nth % 2], max_tokens=_CUT)
        drawn = draw(sampling_params(target, route, ["structured_outputs", "temperature", "n"]))
        add(asking, grammars[1], **{name: value for name, value in drawn.items() if name not in _ENDS_EARLY})
        if route != "chat":
            # If the grammar does not act, the word keeps the model from a tag that would start it halfway.
            steady = {str(word.id): OVERWHELMING_BIAS} if target.has("logit_bias") else None
            bare = bare.with_params(**GREEDY, max_tokens=8, structured_outputs=grammars[0], logit_bias=steady)
            batch.append(bare)
            if route == "generate" and target.frontend == "python" and target.is_at_least("0.32"):
                batch.append(bare.with_extra(reasoning_ended=True))
        if asking.messages and route != "completions":  # Older releases ignore `bad_words` there.
            add(asking, grammars[nth % 2], reasoning=word.text)
    if target.has("chat"):
        formatted = {"type": "json_schema", "json_schema": {"name": "s", "schema": grammars[2]["json"]}}
        batch.append(chat.with_params(**GREEDY, max_tokens=_ROOM["json"], response_format=formatted))
    return batch


def choices_of_several_lines(target: Target) -> st.SearchStrategy[list[Request]]:
    """The first request settles the engine's backend, as any earlier grammar would have."""
    asking = target.chat(CHAT_OPENING).with_params(**GREEDY, max_tokens=_ROOM["choice"])
    return st.just([asking.with_params(structured_outputs={"choice": [text]}) for text in ("up", "a\nb")])


@dataclass(frozen=True)
class Asked:
    request: Request
    thought: int = 0
    """How many tokens come before the grammar's."""
    cause: str | None = None


def expect_obeyed(steering: Steering, case: Sequence[Request]) -> None:
    asked = list(prepared(steering, case))
    for each, reply in zip(asked, steering.server.send([each.request for each in asked]), strict=True):
        left_unjudged(each.request.label)
        expect_within_grammar(steering, each, reply)


def prepared(steering: Steering, case: Sequence[Request]) -> Iterator[Asked]:
    for request in case:
        chat = replace(request, route="chat", prompt=[])
        if not request.messages:
            waits = steering.reasons and not request.extra.get("reasoning_ended")
            yield Asked(request, cause=WAITS_FOR_REASONING if waits else None)
        elif word := request.params.get("reasoning"):
            if steering.reasons and steering.can_bias(request):
                yield from _after_reasoning(steering, chat, word, request.route)
        elif steering.answers_at_once:
            yield Asked(_straining(steering, _on_route(steering, thinking(chat, False), request.route)))
        else:
            not_applicable("the model cannot be made to answer without reasoning, for whose end a grammar waits")


def _after_reasoning(steering: Steering, chat: Request, word: str, route: Route) -> Iterator[Asked]:
    try:
        thought = steering.thought(chat, word)
        longer = chat.with_params(reasoning=None, max_tokens=chat.params["max_tokens"] + len(thought))
        yield Asked(_on_route(steering, steering.after_thought(longer, thought), route), len(thought))
    except UnsteerableError as reason:
        note(f"No grammar was checked after reasoning: {reason}.")


def _on_route(steering: Steering, chat: Request, route: Route) -> Request:
    if route == "chat":
        return chat
    as_ids = replace(chat, route=route, prompt=steering.rendered(chat), messages=[])
    return as_ids.with_params(chat_template_kwargs=None)


def _grammar_of(request: Request) -> dict[str, Any]:
    return dict(
        request.params.get("structured_outputs") or {"json": request.params["response_format"]["json_schema"]["schema"]}
    )


def _straining(steering: Steering, request: Request) -> Request:
    """Biases the model to end, and to close every object and array, too soon. Only the grammar then stops it, so one
    that is too lax shows. A chat under `structured_outputs` is biased to add one member too many instead."""
    if "logit_bias" in request.params:
        return request
    goes_on = request.route == "chat" and "structured_outputs" in request.params
    marks = [",", "}]", '{[":'] if goes_on else ["}]", ",", '{[":']
    return steering.preferring(request, steering.target.eos_ids, marks if "json" in _grammar_of(request) else [])


def expect_within_grammar(steering: Steering, asked: Asked, reply: Reply) -> None:
    if reply.stream and reply.stream.errors:  # It is the same fault as a 500, so it gets the same subject.
        expect(reply).that("answer to a valid request", False, expected="no error", observed=reply.stream.errors[0])
        return
    for completion in reply.completions if any(sound([reply])) else ():
        _expect_within(steering, reply, completion, asked)


def _expect_within(steering: Steering, reply: Reply, completion: Completion, asked: Asked) -> None:
    grammar, check = _grammar_of(asked.request), expect(completion, cause=asked.cause)
    params = completion.params
    was_cut = completion.finish_reason == "length" and len(completion.token_ids) == params["max_tokens"]
    texts = [steering.text_of(completion.token_ids[asked.thought : None if was_cut else -1])]
    if completion.request.route == "chat":
        texts.append(chat_choices(reply)[reply.indexes.index(completion.index)].content)
        # The Rust frontend's grammar lets any chat begin with reasoning and a blank line. None of ours begins so.
        if steering.target.frontend == "rust" and steering.reasons:
            if texts[0].startswith("<"):
                return
            texts = [text.removeprefix("\n\n") for text in texts] if asked.thought else texts
    elif completion.text is not None:
        texts.append(completion.text)
    if not was_cut and (params.get("include_stop_str_in_output") or not params.get("skip_special_tokens", True)):
        texts[1:] = [text.removesuffix(steering.text_of(completion.token_ids[-1:])) for text in texts[1:]]
    expected = f"{'the beginning of ' * was_cut}a text that fits {json.dumps(grammar, ensure_ascii=False)}"
    for subject, text in zip(("output under a grammar", "text under a grammar"), texts, strict=False):
        if not check.that(subject, fits(text, grammar, was_cut), expected=expected, observed=repr(text)):
            return
    if not was_cut:
        check.equal("finish reason", observed=completion.finish_reason, expected="stop")


def fits(text: str, grammar: dict[str, Any], was_cut: bool) -> bool:
    """For the grammars of this module. Some tokenizers drop or add a space at the start of a text."""
    match grammar:
        case {"choice": choices}:
            pattern = "|".join(map(regex.escape, choices))
        case {"json": schema}:
            pattern = rf"\s*{_json_pattern(schema)}\s*"
        case _:
            pattern = grammar["regex"]
    text = text.rstrip(PART_OF_A_CHARACTER) if was_cut else text
    return bool(regex.fullmatch(f" ?(?:{pattern})", text, partial=was_cut))


def _json_pattern(schema: dict[str, Any]) -> str:
    """A pattern can also tell whether a document that was cut could still have become valid."""
    comma = r"\s*,\s*"
    match schema:
        case {"enum": values}:
            return f"(?:{'|'.join(regex.escape(json.dumps(each)) for each in values)})"
        case {"type": "boolean"}:
            return _json_pattern({"enum": [True, False]})
        case {"type": "integer", "minimum": low, "maximum": high}:
            return _json_pattern({"enum": range(low, high + 1)})
        case {"type": "array", "items": items, "maxItems": count}:
            return rf"\[\s*{comma.join([_json_pattern(items)] * count)}\s*\]"
    members = [rf'"{name}"\s*:\s*{_json_pattern(each)}' for name, each in schema["properties"].items()]
    return rf"\{{\s*(?:{'|'.join(map(comma.join, permutations(members)))})\s*\}}"
