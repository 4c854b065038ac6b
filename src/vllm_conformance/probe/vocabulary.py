"""Real text as token ids, and words that are one token each, from the model's tokenizer or else the server's."""

import re
from dataclasses import dataclass

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Word
from vllm_conformance.errors import ConformanceError
from vllm_conformance.strategies.tokens import prose
from vllm_conformance.wire.connection import Answer, Connection

_WORDS = re.findall(r" \w+", " of to in it is we on at by up my go no so he as be do if or me us")
_REPEATS = 3
FEWEST_WORDS = 8


@dataclass(frozen=True)
class Vocabulary:
    text_ids: list[int]
    words: list[Word]
    server_has_tokenizer: bool


def texts_to_encode() -> list[str]:
    return [" ".join(prose()), *(word * _REPEATS for word in _WORDS)]


def probe_vocabulary(connection: Connection, served_name: str, model: ModelFacts | None) -> Vocabulary:
    answers: list[Answer] = []
    for text in texts_to_encode():
        body = {"model": served_name, "prompt": text, "add_special_tokens": False}
        silent = answers and answers[-1].status is None  # Each further try would wait as long.
        answers.append(answers[-1] if silent else connection.ask("/tokenize", body))
    by_server = [answer.json().get("tokens") for answer in answers]
    server_encodes = all(ids and isinstance(ids, list) and all(type(each) is int for each in ids) for ids in by_server)
    if model is None and not server_encodes:
        raise ConformanceError(f"The server does not tokenize ({answers[0]}). Name its tokenizer with --model.")
    encoded: list[list[int]] = model.encoded if model else [list(ids or ()) for ids in by_server]
    words = _single_token_words(encoded[1:])
    if server_encodes and words != _single_token_words([list(ids or ()) for ids in by_server[1:]]):
        raise ConformanceError(f"--model has another tokenizer than {served_name}, the model that the server serves.")
    if len(words) < FEWEST_WORDS:
        raise ConformanceError("The tokenizer splits short English words, so outputs cannot be forced to known text.")
    return Vocabulary(encoded[0], words, server_has_tokenizer="skip_tokenizer_init" not in answers[0].text)


def _single_token_words(encoded: list[list[int]]) -> list[Word]:
    # Some tokenizers start a text with a marker of their own, so one token more is allowed.
    return [
        Word(ids[-1], word)
        for word, ids in zip(_WORDS, encoded, strict=True)
        if _REPEATS <= len(ids) <= _REPEATS + 1 and ids[-1] == ids[-2]
    ]
