"""What a chat choice holds besides its token ids, which a `Completion` cannot do without."""

from dataclasses import dataclass
from typing import Any

from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.megatron import MOVED_FIELDS

REASONING_KEYS = ("reasoning", "reasoning_content")


@dataclass(frozen=True)
class ChatChoice:
    fields: dict[str, Any]

    @property
    def message(self) -> dict[str, Any]:
        return dict(self.fields["message"])

    @property
    def finish_reason(self) -> str:
        return str(self.fields["finish_reason"])

    @property
    def reasoning(self) -> str:
        return next((text for key in REASONING_KEYS if isinstance(text := self.message.get(key), str)), "")

    @property
    def as_history(self) -> dict[str, Any]:
        """The message that a client puts into the next turn."""
        reasoning = dict.fromkeys(REASONING_KEYS, self.reasoning) if self.reasoning else {}
        return {"role": "assistant", "content": self.message.get("content") or "", **reasoning}

    @property
    def logprobs(self) -> list[float] | None:
        listed = self.fields.get("logprobs")
        return None if listed is None else [entry["logprob"] for entry in listed["content"]]

    @property
    def misplaced_fields(self) -> list[str]:
        return [name for name in MOVED_FIELDS if name in self.fields]


def chat_choices(reply: Reply) -> list[ChatChoice]:
    """None if the reply is unreadable; the guards report that."""
    return [ChatChoice(fields) for fields in reply.document["choices"]] if reply.readable else []
