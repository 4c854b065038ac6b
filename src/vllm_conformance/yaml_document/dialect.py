"""YAML as people type it: how its scalars and its white space are read."""

import functools
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.reader import Reader
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner
from ruamel.yaml.tag import Tag

PADDED_NUMBER = re.compile(r"[-+]?0[0-9][0-9_]*")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

TAG = "tag:yaml.org,2002:"
_ANCHOR_CHARACTERS = string.ascii_letters + string.digits + "-_"
_TEXT = re.compile(r"[yYnN=]|[-+.]_.*|.*:.*")
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_TAB_TO_KEEP = re.compile(r"(?P<kept>(?<![^\r\n]) *\t[ \t]*+(?=[^#\r\n\0])|\\\t)|\t")
_INDENT_AND_KEY = re.compile(r"^[ \xa0]*(-[ \xa0]+)*([\w.-]+:[ \xa0]+)?", re.MULTILINE)


class _Resolver(VersionedResolver):
    """YAML 1.1, in which `yes` and `no` are booleans. `y`, `n`, `=` and `12:30` stay text."""

    processing_version = (1, 1)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not ScalarNode or not implicit[0]:
            return tag
        if _TEXT.fullmatch(value):
            return self.DEFAULT_SCALAR_TAG
        if PADDED_NUMBER.fullmatch(value):
            return Tag(suffix=TAG + "int")
        return Tag(suffix=TAG + "float") if _EXPONENT.fullmatch(value) else tag


class _Constructor(SafeConstructor):
    def construct_yaml_int(self, node: Any) -> int:
        """`010` is ten: nobody counts GPUs or tokens in octal."""
        return int(node.value) if PADDED_NUMBER.fullmatch(node.value) else super().construct_yaml_int(node)


_Constructor.add_constructor(TAG + "int", _Constructor.construct_yaml_int)


class _Reader(Reader):
    """Shows the scanner a space for a tab that does not indent, as YAML allows, and for a no-break space in front of
    a value, as a web page leaves them. Values keep both."""

    @functools.cached_property
    def _spaced(self) -> str:
        text = _INDENT_AND_KEY.sub(lambda match: match[0].replace("\xa0", " "), self.buffer)
        return _TAB_TO_KEEP.sub(lambda match: match["kept"] or " ", text)

    def peek(self, index: int = 0) -> str:
        return self._spaced[self.pointer + index]


class _Scanner(Scanner):
    """Also takes `{stop:[a]}`, with no space after the colon, and `*alias: 1`, with none before it."""

    def scan_plain(self) -> Any:
        with self._ending_between(":", "[]{}," if self.flow_level else ""):
            return super().scan_plain()

    def scan_anchor(self, TokenClass: Any) -> Any:
        with self._ending_between(_ANCHOR_CHARACTERS, ":"):
            return super().scan_anchor(TokenClass)

    @contextmanager
    def _ending_between(self, before: str, after: str) -> Iterator[None]:
        peek = self.reader.peek
        self.reader.peek = lambda at=0: " " if at and peek(at - 1) in before and peek(at) in after else peek(at)
        try:
            yield
        finally:
            del self.reader.peek


class _Yaml(YAML):
    # The resolver's holds, whatever a `%YAML` line says.
    version = None  # type: ignore[override]


def new_parser() -> YAML:
    yaml = _Yaml(typ="safe", pure=True)
    yaml.Reader, yaml.Scanner, yaml.Resolver, yaml.Constructor = _Reader, _Scanner, _Resolver, _Constructor
    return yaml
