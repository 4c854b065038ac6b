"""The `vllm-conformance` command."""

import argparse
import io
import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from vllm_conformance.errors import ConformanceError
from vllm_conformance.harness.clause import all_clauses
from vllm_conformance.harness.options import RunOptions, add_model_options, add_run_options
from vllm_conformance.harness.score import score_run
from vllm_conformance.harness.session import DEFAULT_WORKERS, run_suites
from vllm_conformance.results.report import EXIT_STATUS
from vllm_conformance.results.terminal import last_screen
from vllm_conformance.results.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    arguments = _parser().parse_args(words[:split], argparse.Namespace(server_flags=words[split + 1 :]))
    # Model output can hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = arguments.command(arguments)
        print(end="", flush=True)
    except ConformanceError as error:
        print("error:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
    except KeyboardInterrupt:
        print("error: Interrupted.", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        print(printable(f"error: vllm-conformance crashed ({type(error).__name__}: {error})"), file=sys.stderr)
    else:
        return status
    return EXIT_STATUS["incomplete"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="vllm-conformance", description="Contract tests for live vLLM servers.")
    parser.add_argument("--version", action="version", version=metadata.version("vllm-conformance"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser(
        "run",
        help="check a server",
        description="Check a running server (--url), or install and start one (--vllm).",
        epilog="Words after -- go to `vllm serve`. Exit status: 0 pass, 1 fail, 2 incomplete or misuse.",
        allow_abbrev=False,
    )
    add_run_options(run.add_argument)
    run.add_argument("--strict", action="store_true", help="also fail on catalogued upstream faults")
    run.add_argument("--workers", metavar="N", type=_count, default=DEFAULT_WORKERS, help="processes that send (4)")
    run.set_defaults(command=_run)

    score = commands.add_parser(
        "score",
        help="compare a stored run with transformers",
        description="Make a run's reference pass later, or on another machine, and update its report.",
        allow_abbrev=False,
    )
    score.add_argument("run", metavar="RUN", type=Path, help="a run folder")
    add_model_options(score.add_argument)
    score.set_defaults(command=_score)

    commands.add_parser("clauses", help="list the clauses and their rules").set_defaults(command=_clauses)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _run(arguments: argparse.Namespace) -> int:
    options = RunOptions.from_arguments(arguments, strict=arguments.strict, server_flags=arguments.server_flags)
    return run_suites(options, arguments.workers)


def _score(arguments: argparse.Namespace) -> int:
    report = score_run(
        arguments.run, arguments.model, arguments.models, arguments.reference, arguments.reference_dtype, print
    )
    print("\n".join(last_screen(report, arguments.run)))
    return EXIT_STATUS[report.verdict]


def _clauses(arguments: argparse.Namespace) -> int:
    clauses = all_clauses()
    width = max(len(clause.id) for clause in clauses) + 2
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for clause in clauses:
        print(textwrap.fill(clause.rule, columns, initial_indent=clause.id.ljust(width), subsequent_indent=" " * width))
    return 0
