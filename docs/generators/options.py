"""options.md, from the command's parser."""

import argparse
import re
from collections import Counter

from generators.markdown import joined, table
from vllm_conformance.cli import _parser

VARIABLES = {
    "VLLM_API_KEY": "The server's API key. It is masked in everything that a run stores or prints.",
    "HF_TOKEN": "Your Hugging Face token, for a gated or private model. Weights go to the usual Hugging Face cache.",
    "VLLM_CONFORMANCE_CACHE": "Where installed vLLMs and earlier nights' failures are kept. The default is "
    "`vllm-conformance` under XDG_CACHE_HOME or `~/.cache`.",
    "CUDA_VISIBLE_DEVICES": "The GPUs that a run may use. If it lists no more than the server needs, they are used "
    "even when they are busy.",
    "VLLM_ENABLE_CUDA_COMPATIBILITY": "`1` skips the check that the driver supports the build's CUDA version. So does "
    "cuda-compat in LD_LIBRARY_PATH.",
    "VLLM_RUST_FRONTEND_PATH": "The `vllm-rs` binary for the Rust frontend. By default it comes from the build or "
    "else from the official wheel of the same release.",
    "TMPDIR": "Where `--weights auto` and `--adapter auto` write what they derive. It is deleted when the run ends.",
}
_OTHER_VARIABLES = """\
vLLM is installed by uv, which reads its `UV_*` variables and your user-level `uv.toml`. Proxy variables apply to
remote servers only. A server that the run starts inherits your environment, apart from `PYTHONPATH` and
`PYTHONHOME`, and a variable that you have set keeps its value."""
_INTRODUCTION = """\
`vllm-conformance COMMAND --help` prints the same texts, and `python docs/generate.py` makes this page from them.
A command exits with 0 for a pass, 1 for a failure, and 2 if it could not finish or was given bad input.

In a clone, `pytest suites --url URL -n 4` makes the same run as `vllm-conformance run`, and takes the same options.
There `-n` replaces `--workers`, and `--server-flags="..."` replaces the words after `--`."""


def commands() -> dict[str, argparse.ArgumentParser]:
    (choice,) = (each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction))
    return choice.choices


def arguments(command: argparse.ArgumentParser) -> list[argparse.Action]:
    return [each for each in command._actions if each.dest != "help" and each.help != argparse.SUPPRESS]


def spelling(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else str(action.metavar or "")
    value = {"+": f"{value}...", "?": f"[{value}]"}.get(str(action.nargs), value)
    return f"{', '.join(action.option_strings)} {value}".strip()


def with_code(text: str) -> str:
    """Help is written for a terminal, where flags and variables stand bare."""
    code = r"`[^`]*`|(?<![\w-])--[a-z][a-z-]*|\b[A-Z]+(?:_[A-Z]+)+\b"
    return re.sub(code, lambda match: f"`{match[0].strip('`')}`", " ".join(text.split()))


def row(action: argparse.Action) -> tuple[str, str]:
    return f"`{spelling(action)}`", with_code(action.help or "")


def section(name: str, command: argparse.ArgumentParser, shared: list[tuple[str, str]]) -> list[str]:
    actions = arguments(command)
    words = [spelling(each) for each in actions if each.required or not each.option_strings]
    flags = ["[-- FLAGS FOR vllm serve]"] * ("vllm serve" in (command.epilog or ""))
    parts = [f"## {name}", f"`{' '.join(['vllm-conformance', name, *words, '[OPTIONS]', *flags])}`"]
    parts.append(with_code(command.description or ""))
    if own := [list(row(each)) for each in actions if row(each) not in shared]:
        parts.append(table(["Argument", "Meaning"], own))
    if others := [f"`{each.option_strings[-1]}`" for each in actions if row(each) in shared]:
        parts.append(f"It takes these [shared options](#shared-options): {', '.join(others)}.")
    return parts


def page() -> str:
    uses = Counter(row(each) for command in commands().values() for each in arguments(command) if each.option_strings)
    shared = sorted(each for each, count in uses.items() if count > 1)
    return joined(
        [
            "# Commands and options",
            _INTRODUCTION,
            *(part for name, command in commands().items() for part in section(name, command, shared)),
            "## Shared options",
            table(["Option", "Meaning"], list(map(list, shared))),
            "## Environment variables",
            table(["Variable", "Meaning"], [[f"`{name}`", with_code(text)] for name, text in VARIABLES.items()]),
            _OTHER_VARIABLES,
        ]
    )
