"""The last screen of each command: a summary that fits the terminal or, with -v, the details."""

from vllm_conformance.results.terminal.details import changes_screen, last_screen, matrix_screen, upgrade_screen
from vllm_conformance.results.terminal.output import room_on, show
from vllm_conformance.results.terminal.summary import changes_summary, matrix_summary, report_summary

__all__ = [
    "changes_screen",
    "changes_summary",
    "last_screen",
    "matrix_screen",
    "matrix_summary",
    "report_summary",
    "room_on",
    "show",
    "upgrade_screen",
]
