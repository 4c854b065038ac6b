"""Steers an output where a grammar alone cannot: through its reasoning, and into the tokenizer's own spelling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vllm_conformance.checks.template import due_prompts
from vllm_conformance.contract.expect import not_applicable
from vllm_conformance.contract.target import CHAT_OPENING, Target, Word
from vllm_conformance.strategies.forced_chats import thinking_aloud
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.wire.chat_choice import ChatChoice, chat_choices
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.rendering import TOKENIZE, to_tokenize
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

# A bias is at most 100. Each of these outbids the next by more than a model's own logits usually differ.
_FIRST_OF_A_THOUGHT, _IN_A_THOUGHT, _SPACE_IN_A_THOUGHT, _AFTER_A_THOUGHT = 100.0, 82.0, 64.0, 45.0
_MOST_BIAS = 100.0
_LONGEST_THOUGHT = 8
_THINK = "<think>"


class UnsteerableError(Exception):
    """This server cannot be made to give the output, which is no fault. The message says why."""


@contextmanager
def where_steerable() -> Iterator[None]:
    try:
        yield
    except UnsteerableError as reason:
        not_applicable(str(reason))


def thinking(request: Request, on: bool) -> Request:
    """Templates know the switch by one of two names."""
    return request.with_params(chat_template_kwargs={"enable_thinking": on, "thinking": on})


def with_answer(conversation: Request, answer: dict[str, Any]) -> Request:
    return replace(conversation, messages=[*conversation.messages, answer]).with_params(add_generation_prompt=False)


@dataclass
class Steering:
    """It asks the server only for what is needed, and only once."""

    server: Server
    target: Target
    _texts: dict[tuple[int, ...], str] = field(default_factory=dict)
    _marks: dict[str, list[int]] = field(default_factory=dict)

    def text_of(self, token_ids: Sequence[int]) -> str:
        """Special tokens included."""
        if (key := tuple(token_ids)) not in self._texts:
            reply = self.server.send_alone(Request.to("/detokenize", {"tokens": list(key)}))
            if not isinstance(text := reply.document.get("prompt"), str):
                raise UnsteerableError(f"the server does not turn ids into text: /detokenize answers {reply.answer}")
            self._texts[key] = text
        return self._texts[key]

    def tokens_of(self, text: str) -> list[Word]:
        """Each in the vocabulary's spelling, which shows if one token begins with another."""
        body = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
        ids = _ids_in(reply := self.server.send_alone(Request.to(TOKENIZE, body)))
        spellings = reply.document.get("token_strs")
        if not (isinstance(spellings, list) and len(spellings) == len(ids)):
            spellings = [self.text_of([each]) for each in ids]
        return [Word(each, str(spelling)) for each, spelling in zip(ids, spellings, strict=True)]

    def preferring(self, request: Request, eos_ids: Sequence[int], marks: Sequence[str]) -> Request:
        """Wherever a grammar leaves a choice, EOS comes first, and then the characters of each of `marks` in turn."""
        if not self.can_bias(request):
            return request
        for mark in set("".join(marks)) - self._marks.keys():
            self._marks[mark] = [each.id for each in self.tokens_of(mark)[-1:]]
        ranks = [eos_ids, *([each for mark in group for each in self._marks[mark]] for group in marks)]
        step = _MOST_BIAS / len(ranks)
        return _biased(request, {each: _MOST_BIAS - step * rank for rank, ids in enumerate(ranks) for each in ids})

    def rendered(self, conversation: Request) -> list[int]:
        """By the model's template where that is known, since a server that renders wrongly would excuse itself."""
        if not self.target.has("chat_template"):
            return _ids_in(self.server.send_alone(to_tokenize(conversation)))
        if not (prompts := due_prompts(conversation, self.target)):
            raise UnsteerableError("the model's chat template refuses the conversation")
        return prompts[0]

    def _first_word(self, thinks: bool) -> ChatChoice | None:
        request = thinking(thinking_aloud(self.target, self.target.words[0], 1), thinks)
        return next(iter(chat_choices(self.server.send_alone(request))), None)

    @cached_property
    def reasons(self) -> bool:
        """Whether there is a reasoning parser, even one that the server's defaults switch off."""
        if self.target.has("reasoning_parser") or not self.target.has("chat"):
            return self.target.has("reasoning_parser")
        return bool((choice := self._first_word(thinks=True)) and choice.reasoning) or self._hides_the_tag()

    def _hides_the_tag(self) -> bool:
        """For the Rust frontend, reasoning begins only with its tag."""
        if self.target.frontend != "rust" or len(tag := self.tokens_of(_THINK)) != 1:
            return False
        request = thinking(self.target.chat(CHAT_OPENING), True).with_params(**GREEDY, max_tokens=1)
        choices = chat_choices(self.server.send_alone(_biased(request, {tag[0].id: _MOST_BIAS})))
        return any(choice.token_ids == [tag[0].id] and not choice.content for choice in choices)

    @cached_property
    def answers_at_once(self) -> bool:
        """Whether a chat can do without reasoning, for whose end a grammar waits. A parser heeds the switch even where
        the template has none, as in Qwen3's Thinking models, but the grammar goes by the prompt."""
        if not ((choice := self._first_word(thinks=False)) and choice.content and not choice.reasoning):
            return False
        chat = self.target.chat(CHAT_OPENING)
        return not self.reasons or self.rendered(thinking(chat, False)) != self.rendered(thinking(chat, True))

    def can_bias(self, request: Request) -> bool:
        """The Rust frontend refuses `logit_bias` only on generate."""
        only_there = self.target.frontend == "rust" and not self.target.has("speculation")
        return self.target.has("logit_bias") or (only_there and request.route != "generate")

    def spelling(self, request: Request, tokens: Sequence[Word], most: float = _MOST_BIAS) -> Request:
        """A grammar takes any spelling of its text. With this bias the longest of `tokens` that fits comes next."""
        if not self.can_bias(request):
            return request
        distinct = set(tokens)
        ranks = {each.id: sum(each.text.startswith(other.text) for other in distinct) for each in tokens}
        return _biased(request, {each: most * rank / max(ranks.values()) for each, rank in ranks.items()})

    def thought(self, conversation: Request, word: str) -> list[Word]:
        """A reasoning of this one word as the template writes it, up to the token that ends it."""
        if not (self.reasons and self.can_bias(conversation)):
            raise UnsteerableError("reasoning can be forced only with a reasoning parser and logit_bias")
        conversation = thinking(conversation, True)
        prompt = self.rendered(conversation)
        ids = self.rendered(
            with_answer(conversation, {"role": "assistant", "content": CHAT_OPENING, "reasoning": word})
        )
        tokens: list[Word] = []
        for token_id in ids[len(prompt) :][:_LONGEST_THOUGHT] if ids[: len(prompt)] == prompt else ():
            said = any(each.text.strip() == word.strip() for each in tokens)
            tokens.append(Word(token_id, self.text_of([token_id])))
            if said and tokens[-1].text.strip():
                return tokens
        raise UnsteerableError("the chat template does not show how reasoning ends")

    def after_thought(self, request: Request, thought: Sequence[Word], then: Sequence[Word] = ()) -> Request:
        """A chat that begins with `thought`. No grammar acts there, so a bias puts its tokens ahead of all others, and
        at each step `bad_words` bars those whose turn it is not. `then` is how the rest should be spelled."""
        request = self.spelling(thinking(request, True), then, _AFTER_A_THOUGHT)
        bias = {each.id: _IN_A_THOUGHT if each.text.strip() else _SPACE_IN_A_THOUGHT for each in thought}
        bias[thought[0].id] = _FIRST_OF_A_THOUGHT
        barred = [
            "".join(each.text for each in thought[:step]) + rival.text
            for step, due in enumerate([*thought[1:], *then[:1]], start=1)
            for rival in dict.fromkeys(thought)
            if rival.id != due.id and bias[rival.id] >= bias.get(due.id, 0)
        ]
        request = _biased(request, bias).with_params(bad_words=barred)
        trial = self.server.send_alone(replace(request.with_params(max_tokens=len(thought), n=None), extra={}))
        if not (trial.only and trial.only.token_ids == [each.id for each in thought]):
            raise UnsteerableError("the model's reasoning cannot be forced to an end")
        return request


def _biased(request: Request, bias: dict[int, float]) -> Request:
    added = {str(token_id): round(value, 1) for token_id, value in bias.items()}
    return request.with_params(logit_bias=request.params.get("logit_bias", {}) | added or None)


def _ids_in(reply: Reply) -> list[int]:
    ids = reply.document.get("tokens")
    if not (isinstance(ids, list) and all(type(each) is int for each in ids)):
        raise UnsteerableError(f"the server does not tokenize: {TOKENIZE} answers {reply.answer}")
    return ids
