"""`chat.`: short chats, and what a later turn's prompt keeps of the earlier ones.

On vLLM the answers are forced to whole words, so a pass does not promise that freely sampled tokens survive being
turned into text and back. On Megatron nothing can be forced: `chat.ignore-eos` asks for a one-word answer, and is
`not-run` if no EOS comes.
"""

from dataclasses import replace

from hypothesis import strategies as st

from vllm_conformance.checks.endings import due_text, forced
from vllm_conformance.checks.template import due_prompts, holds_reasoning, reasoning_of, shared_length
from vllm_conformance.contract.expect import Violation, expect, note
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target, Word
from vllm_conformance.strategies.forced_chats import after_reasoning, repeating, thinking_aloud, without_ids
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.chat_choice import REASONING_KEYS, chat_choices
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

_ROOM_TO_FINISH = 128
_THOUGHT_WORDS = 2

_FOR_TRAINERS = (
    "That is no fault of the server, but a trainer that joins turns into one sequence must carry the ids itself."
)


def _ending(target: Target, word: Word, stop_id: int, room: int) -> Request:
    """A chat that comes to `stop_id` at once or, where nothing can be forced, to an EOS soon."""
    if target.dialect.is_megatron:
        question = target.chat(f"Reply with this one word and nothing else:{word.text}")
        brief = {"max_tokens": _ROOM_TO_FINISH, "chat_template_kwargs": {"enable_thinking": False}}
        return question.with_params(**GREEDY, **brief)
    stops = None if stop_id in target.eos_ids else [stop_id]
    return repeating(target, word, room).with_params(**target.confining([stop_id]), stop_token_ids=stops)


@st.composite
def with_and_without_ids(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = repeating(target, word, draw(st.integers(1, 4)))
    # Logprobs are made from the ids, so a server has them at hand there.
    unasked = without_ids(request.with_params(logprobs=draw(st.sampled_from([0, None]))))
    return [request, unasked, request.with_extra(return_token_ids=False)]


@st.composite
def with_and_without_logprobs(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = repeating(target, word, draw(st.integers(2, 5)))
    asking = request.with_params(logprobs=draw(st.integers(0, min(2, target.max_logprobs))))
    refusing = [request.with_extra(logprobs=False)] if draw(st.booleans()) else []
    return [asking if draw(st.booleans()) else without_ids(asking), request, *refusing]


@st.composite
def cut_and_ended(draw: st.DrawFn, target: Target) -> list[Request]:
    word, stop = draw(words(target, 2))
    count, stop_id = draw(st.integers(2, 5)), draw(st.sampled_from([*target.eos_ids, stop.id]))
    return [repeating(target, word, count), _ending(target, word, stop_id, count)]


@st.composite
def past_the_eos(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = _ending(target, word, draw(st.sampled_from(target.eos_ids)), draw(st.integers(3, 6)))
    return [request.with_params(ignore_eos=True)]


@st.composite
def unfinished_thoughts(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    return [thinking_aloud(target, word, draw(st.integers(3, 8)))]


@st.composite
def earlier_reasoning(draw: st.DrawFn, target: Target) -> list[Request]:
    some = draw(words(target, 1 + draw(st.integers(_THOUGHT_WORDS, 5))))
    keys = draw(st.sampled_from([REASONING_KEYS, REASONING_KEYS[:1], REASONING_KEYS[1:]]))
    return [after_reasoning(target, some, keys, in_tool_loop=False)]


@st.composite
def reasoning_in_tool_loops(draw: st.DrawFn, target: Target) -> list[Request]:
    some = draw(words(target, 1 + draw(st.integers(_THOUGHT_WORDS, 5))))
    spellings = [REASONING_KEYS[:1], REASONING_KEYS[1:], *([REASONING_KEYS] if draw(st.booleans()) else [])]
    return [after_reasoning(target, some, keys, in_tool_loop=True) for keys in spellings]


def _whole_turn(target: Target, word: Word, count: int, said: str) -> Request:
    """`word` a few times and then, if that can be forced, the EOS with which the template ends a turn."""
    request = repeating(target, word, count, said)
    ends = [each for each in target.eos_ids if target.chat_frame and each in target.chat_frame.ids_after]
    if not (ends and target.has("logit_bias")):
        return request
    bias = {str(word.id): OVERWHELMING_BIAS / 2, str(ends[0]): OVERWHELMING_BIAS}
    return request.with_params(allowed_token_ids=None, logit_bias=bias, min_tokens=count, max_tokens=count + 1)


@st.composite
def turns(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each request gives one turn its user message and its parameters."""
    *answers, last = draw(words(target, draw(st.integers(2, 4))))
    said = draw(st.sampled_from(["", last.text, " on,\n", " café 好"]))
    return [*(_whole_turn(target, word, draw(st.integers(2, 4)), said) for word in answers), repeating(target, last, 1)]


@st.composite
def megatron_switches(draw: st.DrawFn, target: Target) -> list[Request]:
    (word,) = draw(words(target, 1))
    request = repeating(target, word, draw(st.integers(2, 6)))
    return [
        request.with_params(logprobs=0),
        without_ids(request).with_extra(return_raw_text=True),
        without_ids(request).with_extra(prevent_retokenization=True),
    ]


def expect_reasoning_as_templated(reply: Reply, target: Target) -> None:
    if reply.echoed_prompt and (due := due_prompts(reply.request, target)):
        observed, expected = (
            "kept" if holds_reasoning(prompt, reply.request, target) else "dropped"
            for prompt in (reply.echoed_prompt, due[0])
        )
        keys = [key for key in REASONING_KEYS if any(key in message for message in reply.request.messages)]
        expect(reply, where=f"sent as {' and '.join(keys)}").equal(
            "earlier reasoning", observed=observed, expected=expected
        )


def continuations(earlier: Reply, turn: Request) -> list[Request]:
    """`turn` after the message as it came and, if that has reasoning, after its whole text as plain content.

    Many templates drop reasoning. The second form still shows whether the server keeps the rest.
    """
    if not (earlier.only and earlier.echoed_prompt):
        return []
    (choice,) = chat_choices(earlier)[:1]
    answers = [choice.as_history, *[{"role": "assistant", "content": earlier.only.text}] * bool(choice.reasoning)]
    return [replace(turn, messages=[*earlier.request.messages, answer, turn.messages[-1]]) for answer in answers]


def expect_extension(earlier: Reply, later: Reply, target: Target) -> None:
    if not (earlier.only and earlier.echoed_prompt and later.echoed_prompt):
        return
    # The template is given the server's text, so a wrong text would pass for the template's doing.
    for completion in forced([earlier.only]):
        observed, expected = (repr(text.strip()) for text in (completion.text or "", due_text(completion, target)))
        if not expect(completion).equal("text", observed=observed, expected=expected):
            return
    tokens = earlier.echoed_prompt + earlier.only.token_ids
    kept, due = shared_length(tokens, later.echoed_prompt), len(tokens)
    if kept < due:
        if not (rendered := due_prompts(later.request, target)):
            return
        due = min(shared_length(tokens, prompt) for prompt in rendered)
    check = expect(
        later,
        earlier,
        where=f"from position {kept}: {later.echoed_prompt[kept : kept + 4]} for {tokens[kept : kept + 4]}",
    )
    if check.at_least("tokens kept from the earlier turn", observed=kept, limit=due) and kept < len(tokens):
        note(f"A turn's prompt does not extend the turn before: {_why_not(earlier, later, kept)}. {_FOR_TRAINERS}")


def _why_not(earlier: Reply, later: Reply, kept: int) -> str:
    if kept < len(earlier.echoed_prompt or ()):
        return "the chat template rewrites the earlier prompt"
    if reasoning_of(later.request.messages[-2]):
        return "the chat template drops or rewrites the reasoning of an earlier answer"
    return "an earlier answer's text goes through the chat template and the tokenizer to other ids"


@symptom("reasoning-content-dropped")
def _reasoning_content_dropped(reply: Reply, violation: Violation, target: Target) -> bool:
    return violation.observed == "dropped" and not any("reasoning" in message for message in reply.request.messages)
