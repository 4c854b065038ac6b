"""The `vllm-conformance` command."""

import argparse
import io
import os
import shutil
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.commands.bisect import bisect
from vllm_conformance.commands.matrix.local import Local
from vllm_conformance.commands.matrix.on_ray import Cluster, NoCluster, NoClusterError
from vllm_conformance.commands.matrix.plan import Runner, plan
from vllm_conformance.commands.matrix.run import run_matrix
from vllm_conformance.commands.replay import replaying
from vllm_conformance.commands.score import score_run
from vllm_conformance.commands.upgrade import upgrade
from vllm_conformance.contract.clause import in_listing_order
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import client_clause, resolve_clients, shipped
from vllm_conformance.judging.conclude import diff
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions, command_line, read_sampling
from vllm_conformance.results.cells import combined_verdict
from vllm_conformance.results.folder import RunFolder, new_folder
from vllm_conformance.results.report import EXIT_STATUS
from vllm_conformance.results.terminal import changes_screen, last_screen, matrix_screen, upgrade_screen
from vllm_conformance.results.text import for_a_log
from vllm_conformance.rollout_files.reading import read_files
from vllm_conformance.runner.arguments import (
    add_audit_options,
    add_check_options,
    add_clause_options,
    add_client_option,
    add_model_options,
    add_own_traffic_options,
    add_policy_options,
    add_reference_options,
    add_run_options,
    add_server_options,
    add_suite_option,
)
from vllm_conformance.runner.session import DEFAULT_WORKERS, run_suites
from vllm_conformance.runner.suites import all_clauses, load_suites
from vllm_conformance.servers.gpus import free_gpus, gpu_count
from vllm_conformance.wire.address import without_passwords


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    split = words.index("--") if "--" in words else len(words)
    arguments = _parser().parse_args(words[:split], argparse.Namespace(server_flags=words[split + 1 :]))
    # Model output can hold characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that child runs are ended too
    try:
        status: int = arguments.command(arguments)
        print(end="", flush=True)
    except ConformanceError as error:
        _complain(*str(error).splitlines())
    except KeyboardInterrupt:
        _complain("Interrupted.")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _complain(str(error))
    except Exception as error:
        _complain(f"vllm-conformance crashed ({type(error).__name__}: {error})")
    else:
        return status
    finally:
        signal.signal(signal.SIGTERM, terminate)
    return EXIT_STATUS["incomplete"]


def _complain(*lines: str) -> None:
    """A URL may be typed where none belongs, and be quoted back."""
    print("error:", "\n".join(for_a_log(without_passwords(line)) for line in lines), file=sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(" ".join(map(without_passwords, message.split(" "))))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vllm-conformance", description="Contract tests for live vLLM servers.")
    parser.add_argument("--version", action="version", version=metadata.version("vllm-conformance"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(handler: Callable[[argparse.Namespace], int], summary: str, serves: bool = False) -> Callable[..., Any]:
        epilog = "Words after -- go to `vllm serve`. " * serves + "Exit status: 0 pass, 1 fail, 2 incomplete or misuse."
        own = commands.add_parser(
            handler.__name__.lstrip("_"), help=summary, description=handler.__doc__, epilog=epilog, allow_abbrev=False
        )
        own.set_defaults(command=handler)
        return own.add_argument

    add = command(_run, "check a server", serves=True)
    add_run_options(add)
    _add_verdict_options(add)

    add = command(_score, "compare a stored run with transformers")
    add("run", metavar="RUN", type=Path, help="a run folder")
    add_model_options(add)
    add_suite_option(add)

    add_audit_options(command(_audit, "check a trainer's saved rollouts, and name the cause of a mismatch"))

    add = command(_upgrade, "check two servers, and say what changed", serves=True)
    add("--from", dest="before", metavar="SPEC|URL", required=True, help="the vLLM that you have")
    add("--to", dest="after", metavar="SPEC|URL", required=True, help="the one that you want")
    add_check_options(add)
    _add_verdict_options(add)

    add = command(_diff, "say what changed between two stored runs")
    add("before", metavar="RUN", type=Path, help="the earlier run folder")
    add("after", metavar="RUN", type=Path, help="the later one")
    add_client_option(add)
    add_suite_option(add)
    add("--out", metavar="DIR", type=Path, help="a new folder for the result as JSON, HTML and Markdown")

    add = command(_replay, "rerun a finding's stored case")
    add("run", metavar="RUN", type=Path, help="a run folder")
    add("clause", metavar="CLAUSE", nargs="?", help="default: every one that has a finding")
    add_server_options(add)
    add("--disruptive", action="store_true", help="also rerun what can harm the server's other users")
    _add_rerun_options(add)

    add = command(_bisect, "find the first release on which a clause fails", serves=True)
    add("run", metavar="RUN", type=Path, help="a run folder, for the clause's stored case and the model")
    add("clause", metavar="CLAUSE")
    add("--good", metavar="SPEC", required=True, help="a release on which it passes")
    add("--bad", metavar="SPEC", required=True, help="a release of the same package on which it fails")
    _add_rerun_options(add)

    add = command(_matrix, "check several releases, models and variants", serves=True)
    add(
        "--vllm",
        dest="specs",
        metavar="SPEC",
        action="append",
        help="a release; repeat it (default: the one installed here)",
    )
    add("--model", dest="entries", metavar="NAME", action="append", help="an entry of models.yaml; repeat it")
    add("--variant", dest="variants", metavar="NAME", action="append", help="a variant, default or all; repeat it")
    add("--ray", metavar="ADDRESS", help="a running Ray cluster to submit the cells to")
    add("--baseline", metavar="MATRIX", type=Path, help="an earlier matrix: fail only on what got worse since")
    add_reference_options(add)
    add_clause_options(add)
    _add_verdict_options(add)

    add_suite_option(command(_clauses, "list the clauses and their rules"))
    return parser


def _add_verdict_options(add: Callable[..., Any]) -> None:
    add("--strict", action="store_true", help="also fail on catalogued upstream faults")
    add("--workers", metavar="N", type=_count, default=DEFAULT_WORKERS, help="processes that send (4)")


def _add_rerun_options(add: Callable[..., Any]) -> None:
    add_model_options(add)
    add_suite_option(add)
    add_own_traffic_options(add)
    add_policy_options(add)
    add("--out", metavar="DIR", type=Path, help="a new or empty folder for the results (default: under ./runs)")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _options(arguments: argparse.Namespace) -> RunOptions:
    """A command that takes only some of a run's options leaves the others at their defaults."""
    defaults = argparse.ArgumentParser()
    add_run_options(defaults.add_argument)
    whole = argparse.Namespace(**vars(defaults.parse_args([])) | vars(arguments))
    return RunOptions.from_arguments(whole, strict=getattr(whole, "strict", False), server_flags=whole.server_flags)


def _progress(line: str) -> None:
    print(for_a_log(line), file=sys.stderr, flush=True)


def _run(arguments: argparse.Namespace) -> int:
    """Check a running server (--url), or install and start one (--vllm)."""
    return run_suites(_options(arguments), arguments.workers)


def _score(arguments: argparse.Namespace) -> int:
    """Make a run's reference pass later, or on another machine, and update its report."""
    report = score_run(
        arguments.run,
        arguments.model,
        arguments.models,
        arguments.reference,
        arguments.reference_dtype,
        print,
        arguments.suites,
        arguments.max_kl,
    )
    print("\n".join(last_screen(report, arguments.run)))
    return EXIT_STATUS[report.verdict]


def _audit(arguments: argparse.Namespace) -> int:
    """Compare a trainer's saved rollouts with transformers, and name the cause of a mismatch. It needs no server."""
    if arguments.server_flags:
        raise ConformanceError("An audit starts no server, so it takes no words after --.")
    named = ("logprobs_mode", "precision", "noise", "budget", "seed", "reference", "reference_dtype", "max_kl")
    options = AuditOptions(
        arguments.checkpoints,
        arguments.models,
        read_sampling(arguments.sampling),
        **{name: getattr(arguments, name) for name in (*named, "waivers", "baseline", "out")},
        command=command_line(),
    )
    run = audit_sources(read_files(arguments.files), options, _progress)
    print("\n".join(last_screen(run.report, run.folder.path)))
    return EXIT_STATUS[run.report.verdict]


def _upgrade(arguments: argparse.Namespace) -> int:
    """Check two servers one after the other, on the same cases. A regression, lost coverage or a newly broken client
    fails it."""
    run = upgrade(arguments.before, arguments.after, _options(arguments), arguments.workers, _progress)
    print("\n".join(upgrade_screen(run.report, run.folder.path.parent)))
    return EXIT_STATUS[run.report.verdict]


def _diff(arguments: argparse.Namespace) -> int:
    """Compare two run folders. A regression, lost coverage or a newly broken client fails it."""
    runs, own = [StoredRun.open(arguments.before), StoredRun.open(arguments.after)], load_suites(arguments.suites)
    stored = [clause.id for run in runs for clause in run.report.clauses]
    clients = (
        resolve_clients(arguments.client, [*stored, *(each.id for each in all_clauses(own))])
        if arguments.client
        else []
    )
    changes = diff(runs[0], runs[1], clients)
    if arguments.out:
        RunFolder(new_folder(arguments.out)).write_changes(changes)
    print("\n".join(changes_screen(changes)))
    return EXIT_STATUS[changes.verdict]


def _replay(arguments: argparse.Namespace) -> int:
    """Send a finding's stored case to any server. It fails if the fault recurs, be it a known one."""
    run = StoredRun.open_live(arguments.run, "replay")
    if arguments.url is None and arguments.vllm is None:
        raise ConformanceError("Give --url for a running server, or --vllm for a release to install and start.")
    return run_suites(replaying(run, arguments.clause, _options(arguments)), workers=0)


def _bisect(arguments: argparse.Namespace) -> int:
    """Install and start releases between two, to find the first on which a clause's stored case fails."""
    run = StoredRun.open_live(arguments.run, "bisect")
    found = bisect(run, arguments.clause, arguments.good, arguments.bad, _options(arguments), _progress)
    lines = [f"First bad release: {found.bad}", f"Last good release: {found.good}", f"  {found.symptom}"]
    if found.skipped:
        lines.append(f"It may have begun in one that was skipped: {', '.join(found.skipped)}")
    print("\n".join(map(for_a_log, lines)))
    return 0


def _matrix(arguments: argparse.Namespace) -> int:
    """Check each release with each model and variant, for one verdict. With the same --out, it resumes."""
    if not arguments.specs and (arguments.ray or find_spec("vllm") is None):
        raise ConformanceError("Give --vllm for each release to check.")
    options = _options(arguments)
    with ExitStack() as joined:
        runner: Runner = Local(free_gpus(), _progress)
        if arguments.ray is not None:
            try:
                runner = joined.enter_context(Cluster(arguments.ray, _progress))
            except NoClusterError as error:
                _progress(f"error: {without_passwords(error)}")
                runner = NoCluster(error)
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has set its own.
        beside_gpus = bool(runner.most_gpus if arguments.ray else gpu_count())
        jobs = plan(
            arguments.specs or [sys.prefix],
            arguments.entries or [],
            arguments.variants or [],
            options,
            beside_gpus,
            runner.most_gpus,
        )
        result = run_matrix(jobs, runner, options, arguments.workers, arguments.seed is not None, _progress)
    print("\n".join(matrix_screen(result.cells, result.folder)))
    return EXIT_STATUS[combined_verdict(result.cells)]


def _clauses(arguments: argparse.Namespace) -> int:
    """List the clauses and their rules."""
    clauses = in_listing_order([*all_clauses(load_suites(arguments.suites)), *map(client_clause, shipped())])
    rules = {clause.id: clause.rule for clause in clauses} | {each.id: each.rule() for each in INSPECTORS}
    width = max(map(len, rules)) + 2
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for name, rule in rules.items():
        print(textwrap.fill(rule, columns, initial_indent=name.ljust(width), subsequent_indent=" " * width))
    return 0
