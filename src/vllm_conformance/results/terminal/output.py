"""Prints a screen. Colour and the window's size matter only on a terminal."""

from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from vllm_conformance.results.harm import HARMS
from vllm_conformance.results.terminal.layout import Room

_NARROWEST = 40
_PROMPT_LINES = 2
_VERDICT = r"(?:^|(?<=^Verdict:  ))"
_STYLES = {
    r"^[A-Z][^:]{,40}:": "bold",
    rf"{_VERDICT}PASS\b": "bold green",
    rf"{_VERDICT}FAIL\b|^Broken:|^Problem:|^error:": "bold red",
    rf"{_VERDICT}(INCOMPLETE|NOT-RUN|KNOWN|EXCUSED)\b": "bold yellow",
    rf"^Fault( \d+ of \d+)? \({HARMS['silent']}\):": "bold red",
    r"(?<=\d )is past\b": "bold yellow",
    r"(?<=^ {6})(vllm-conformance|vllm|curl|pip|pytest) .*": "cyan",
}


def console_on(stream: TextIO) -> Console:
    """FORCE_COLOR, which many CI jobs set, must not put escape codes into a log."""
    return Console(file=stream, force_terminal=stream.isatty(), soft_wrap=True)


def room_on(stream: TextIO) -> Room:
    if not stream.isatty():
        return Room()
    width, height = console_on(stream).size
    return Room(max(min(width, Room.width), _NARROWEST), min(height - _PROMPT_LINES, Room.height))


def coloured(line: str) -> Text:
    text = Text(line)
    for pattern, style in _STYLES.items():
        text.highlight_regex(pattern, style)
    return text


def show(lines: Sequence[str], stream: TextIO) -> None:
    console = console_on(stream)
    with console.capture() as screen:  # On a closed pipe rich itself would exit with 1, which means a failed check.
        console.print(*map(coloured, lines), sep="\n")
    print(screen.get(), end="", file=stream, flush=True)
