"""How much work a request can be for the server, and how large its reply."""

import json
from dataclasses import dataclass
from typing import Self

from vllm_conformance.wire.request import Request

_BYTES_A_TOKEN = 8192  # Its id, its text, a stream's chunk around it, and its routing in a hundred layers.
_BYTES_A_SCORE = 512
_LARGEST_VOCABULARY = 2**19
_CHARACTERS_A_TOKEN = 2
_DOUBLING_LENGTH = 4096
"""Attention may make a token twice as slow in a sequence of this length as in a short one."""


@dataclass(frozen=True)
class Size:
    """The most that a sound server computes and returns for one request."""

    choices: int = 1
    prompt: int = 0
    output: int = 1
    scores: int = 0
    """Logprobs in the reply, with all their alternatives."""

    @classmethod
    def of(cls, request: Request, context_length: int) -> Self:
        """Some requests are invalid on purpose, so no parameter is trusted to have its type or to fit."""
        if request.route == "other":
            return cls()
        params = request.params
        text = request.messages or request.extra.get("prompt", "")
        prompt = min(len(request.prompt) or len(json.dumps(text)) // _CHARACTERS_A_TOKEN, context_length)
        room = context_length - (prompt if request.prompt else 0)
        output = min(count(params.get("max_completion_tokens"), count(params.get("max_tokens"), room)), room)
        chosen = params.get("logprob_token_ids")
        of_output = _listed(params.get("logprobs")) + (len(chosen) + 1 if isinstance(chosen, list) else 0)
        echoed = params.get("echo") or request.extra.get("echo")
        of_prompt = _listed(params.get("prompt_logprobs")) + (2 * of_output if echoed else 0)
        choices = count(params.get("n"), 1)
        return cls(choices, prompt, output, choices * (prompt * of_prompt + output * of_output))

    @property
    def tokens(self) -> int:
        return self.choices * (self.prompt + self.output)

    @property
    def work(self) -> float:
        """In tokens of a short sequence, on which the server's speed is measured."""
        return self.tokens * (1 + (self.prompt + self.output) / _DOUBLING_LENGTH)

    @property
    def bytes(self) -> int:
        return self.tokens * _BYTES_A_TOKEN + self.scores * _BYTES_A_SCORE


def count(value: object, default: int) -> int:
    return value if isinstance(value, int) and value > 0 else default


def _listed(alternatives: object) -> int:
    if alternatives == -1:
        return _LARGEST_VOCABULARY
    return 0 if alternatives is None else 2 + count(alternatives, 0)
