"""Keeps the API key out of what is stored or shown, without changing what a reply says.

A key such as `sk-3f9a1c7e` in a reply can only be an echo, and goes at once. One such as `token` is also a word of
vLLM's own, so the reply is judged as it came, and the word goes only from its prose, on the way to a file or screen.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from vllm_conformance.resources import SCHEMAS

MASK = "[API key]"

_JSON_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"(\s*:)?')
_PROSE_FIELDS = {"error", "message", "detail"}
_LONG, _LONG_WITH_DIGITS = 16, 8


@cache
def _protocol_words() -> frozenset[str]:
    """Every field name and fixed value that the schemas know."""
    texts = (path.read_text(encoding="utf-8") for path in SCHEMAS.glob("*.json"))
    return frozenset(match[1] for text in texts for match in _JSON_STRING.finditer(text))


@dataclass(frozen=True)
class ApiKey:
    value: str | None = field(default=None, repr=False)

    @cached_property
    def _spellings(self) -> str:
        """A pattern for the key as it is, and as JSON writes it."""
        escaped = json.dumps(self.value)[1:-1]
        spellings = [escaped.replace("/", r"\/"), escaped, self.value or ""]
        return f"(?:{'|'.join(map(re.escape, spellings))})"

    @cached_property
    def _as_a_word(self) -> re.Pattern[str]:
        return re.compile(rf"(?:(?<![\w\\])|(?<=\\[nrt])){self._spellings}(?!\w)")

    @property
    def _is_of_the_protocol(self) -> bool:
        return any((self.value or "") in word for word in _protocol_words())

    @cached_property
    def _is_unmistakable(self) -> bool:
        key = self.value or ""
        mixed = re.search(r"\d", key) and re.search("[A-Za-z]", key)
        return len(key) >= (_LONG_WITH_DIGITS if mixed else _LONG) and not self._is_of_the_protocol

    def without_echoes(self, body: str, model_names: Sequence[object] = ()) -> str:
        """What may be judged. Some people take the model's name for a key, and replies repeat that."""
        if not self.value:
            return body
        if self._is_unmistakable and not any(self.value in str(name or "") for name in model_names):
            return re.sub(self._spellings, MASK, body)
        return re.sub(rf"Bearer {self._spellings}", f"Bearer {MASK}", body)

    def hidden_in(self, prose: str) -> str:
        return self._as_a_word.sub(MASK, prose) if self.value else prose

    def hidden_in_body(self, body: str, status: int | None) -> str:
        """What may be stored. Its structure stays, and so do the values in a good reply that a rule may read later."""
        if not (self.value and status and self._as_a_word.search(body)):
            return body
        if not body.lstrip().startswith(("{", "[", "data:")):
            return self.hidden_in(body)
        name = ""

        def hide(string: re.Match[str]) -> str:
            nonlocal name
            if string[2]:
                name = string[1]
            elif status != 200 or name in _PROSE_FIELDS or name not in _protocol_words():
                return f'"{self.hidden_in(string[1])}"'
            return string[0]

        return _JSON_STRING.sub(hide, body)
