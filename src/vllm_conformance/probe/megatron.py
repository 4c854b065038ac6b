"""Recognises Megatron's inference server, which has chat and none of vLLM's other routes, and learns it from chat."""

from dataclasses import dataclass
from typing import Any, get_args

from vllm_conformance.checks.template import shared_length
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import CHAT_OPENING, ChatFrame, Feature, LogprobsMode, Target, Word
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.errors import ConformanceError
from vllm_conformance.probe.vocabulary import probe_vocabulary
from vllm_conformance.wire import megatron
from vllm_conformance.wire.connection import Answer, Connection
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.request import PATHS, Request

UNVERIFIED = "The checks of Megatron follow its source code; they have never been run against a live Megatron server."

_SERVED_NAME = "EMPTY"  # Megatron reads no name, and answers with this one.
_NO_MESSAGES = "Missing 'messages' field"
_WORDS = (" of", " to", " in", " it", " is", " we", " on", " at", " by", " up")
_ASSUMED_CONTEXT = 2048  # No route states it. The chat clauses stay far below.
_SECONDS_PER_TOKEN = 0.05
_NOT_RULED_OUT = {
    "greedy",
    "unfiltered",
    "chat",
    "megatron",
    "sampling",
    "n",
    "model_facts",
    "chat_template",
    "reasoning",
    "reasoning_parser",
}


@dataclass(frozen=True)
class Megatron:
    flavour: str
    opening_prompt: list[int]
    """The ids of a chat that says only the opening."""


def recognise_megatron(connection: Connection, seconds: float) -> Megatron | None:
    """Only a server that refuses an empty chat in plain text, as Megatron does, is asked to generate a token."""
    refusal = connection.ask(PATHS["chat"], {})
    if refusal.status != 400 or refusal.json() or "messages" not in refusal.text:
        return None
    answer = _chat(connection, CHAT_OPENING, seconds)
    if flavour := megatron.flavour_of(answer.json()):
        return Megatron(flavour, _prompt_ids(connection, answer))
    if _NO_MESSAGES in refusal.text:
        raise _no_ids(connection, answer)
    return None


def megatron_target(connection: Connection, found: Megatron, model: ModelFacts | None, seconds: float) -> Target:
    short = found.opening_prompt
    long = _prompt_ids(connection, _chat(connection, CHAT_OPENING + "".join(_WORDS), seconds))
    start = shared_length(short, long)
    added = long[start : start + len(long) - len(short)]
    words = _words(connection, added, model)
    absent = {
        name: "Megatron is checked on its chat route alone" for name in get_args(Feature) if name not in _NOT_RULED_OUT
    }
    if model is None:
        absent["model_facts"] = "the model's vocabulary and EOS ids are unknown; give --model"
    return Target(
        url=connection.url,
        served_name=_SERVED_NAME,
        version=None,
        context_length=(model and model.context_length) or _ASSUMED_CONTEXT,
        block_size=1,
        max_logprobs=2,
        max_choices=2,
        dialect=Dialect(flavour=found.flavour),
        mode=LogprobsMode(),
        mode_detected=False,
        declared_mode=None,
        absent=absent,
        model=model,
        text_ids=added,
        words=words,
        chat_frame=ChatFrame([], short[:start], short[start:]),
        tolerance=Tolerance.from_noise(0.0, None, model.moe if model else None, {}),
        seconds_per_token=_SECONDS_PER_TOKEN,
        frontend="megatron",
    )


def _words(connection: Connection, added: list[int], model: ModelFacts | None) -> list[Word]:
    """`added` is what the words added to a prompt."""
    if model is None and len(added) == len(_WORDS):
        return [Word(token_id, text) for token_id, text in zip(added, _WORDS, strict=True)]
    words = probe_vocabulary(connection, _SERVED_NAME, model).words
    if any(word.text in _WORDS and word.id not in added for word in words):
        raise ConformanceError(f"--model has another tokenizer than the model that {connection.url} serves.")
    return words


def _chat(connection: Connection, text: str, seconds: float) -> Answer:
    request = Request("chat", params={"max_tokens": 1}, messages=[{"role": "user", "content": text}])
    return connection.ask(request.path, megatron.own_request(request.body(_SERVED_NAME)), seconds)


def _prompt_ids(connection: Connection, answer: Answer) -> list[int]:
    document: Any = answer.json()
    match document:
        case {"choices": [{"message": {"prompt_token_ids": [_, *_] as ids}}, *_]} if all(
            type(each) is int for each in ids
        ):
            return list(ids)
    raise _no_ids(connection, answer)


def _no_ids(connection: Connection, answer: Answer) -> ConformanceError:
    return ConformanceError(
        f"{connection.url} looks like Megatron, but a chat with return_tokenized_data gave no prompt ids ({answer})."
    )
