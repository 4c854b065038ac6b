"""What a chat choice holds besides its token ids, which a `Completion` cannot do without."""

from dataclasses import dataclass
from typing import Any

from vllm_conformance.wire import strict_json
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.logprobs import read_logprobs
from vllm_conformance.wire.megatron import MOVED_FIELDS
from vllm_conformance.wire.table import Table

REASONING_KEYS = ("reasoning", "reasoning_content")


@dataclass(frozen=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str
    """As they came, which need not be JSON."""

    @property
    def parsed_arguments(self) -> dict[str, Any] | None:
        """`None` unless they are a JSON object."""
        try:
            return parsed if isinstance(parsed := strict_json.loads(self.arguments), dict) else None
        except ValueError:
            return None

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def calls_in(message: dict[str, Any]) -> list[ToolCall]:
    calls = message.get("tool_calls") or ()
    return [ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in calls]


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
    def content(self) -> str:
        return self.message.get("content") or ""

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.message)

    @property
    def token_ids(self) -> list[int]:
        """Empty if none came."""
        return list(self.fields.get("token_ids") or ())

    @property
    def scores(self) -> Table:
        """Empty if none came."""
        return read_logprobs("chat", self.fields.get("logprobs") or {})

    @property
    def as_history(self) -> dict[str, Any]:
        """The message that a client puts into the next turn."""
        reasoning = dict.fromkeys(REASONING_KEYS, self.reasoning) if self.reasoning else {}
        return {"role": "assistant", "content": self.content, **reasoning}

    @property
    def logprobs(self) -> list[float] | None:
        listed = self.fields.get("logprobs")
        return None if listed is None else [entry["logprob"] for entry in listed["content"]]

    @property
    def misplaced_fields(self) -> list[str]:
        return [name for name in MOVED_FIELDS if name in self.fields]


def chat_choices(reply: Reply) -> list[ChatChoice]:
    """Those of a stream are joined. None if the reply is unreadable; the guards report that."""
    if not reply.readable:
        return []
    return [ChatChoice(fields) for fields in (reply.stream.joined() if reply.stream else reply.document)["choices"]]
