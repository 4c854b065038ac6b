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
from vllm_conformance.commands.trend import write_trend
from vllm_conformance.commands.upgrade import upgrade
from vllm_conformance.contract.clause import in_listing_order
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.contract import client_clause, resolve_clients, shipped
from vllm_conformance.judging.conclude import diff
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.options import RunOptions, command_line, read_sampling
from vllm_conformance.progress.display import Log, display_on
from vllm_conformance.results import terminal
from vllm_conformance.results.cells import combined_verdict
from vllm_conformance.results.folder import RunFolder, new_folder
from vllm_conformance.results.report import EXIT_STATUS, Report
from vllm_conformance.results.text import for_a_log
from vllm_conformance.results.trend.screen import trend_screen
from vllm_conformance.rollout_files.reading import read_files
from vllm_conformance.runner.arguments import (
    add_audit_options,
    add_check_options,
    add_clause_options,
    add_client_option,
    add_model_options,
    add_out_option,
    add_own_traffic_options,
    add_policy_options,
    add_reference_options,
    add_run_options,
    add_server_options,
    add_suite_option,
)
from vllm_conformance.runner.older_runs import add_missing_harm
from vllm_conformance.runner.session import DEFAULT_WORKERS, run_suites
from vllm_conformance.runner.suites import all_clauses, load_suites
from vllm_conformance.servers.gpus import free_gpus, gpu_count
from vllm_conformance.wire.address import without_passwords

_VERBOSE_HELP = "Print every step, clause and finding, with its `curl` lines. Without it, the result fits one screen."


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
        statuses = "0 if the page was made, 2 misuse" if handler is _trend else "0 pass, 1 fail, 2 incomplete or misuse"
        epilog = "Words after -- go to `vllm serve`. " * serves + f"Exit status: {statuses}."
        own = commands.add_parser(
            handler.__name__.lstrip("_"), help=summary, description=handler.__doc__, epilog=epilog, allow_abbrev=False
        )
        own.set_defaults(command=handler)
        if handler in (_run, _score, _audit, _upgrade, _diff, _replay, _bisect, _matrix):
            own.add_argument("-v", "--verbose", action="store_true", help=_VERBOSE_HELP)
        return own.add_argument

    add = command(_run, "check a server", serves=True)
    add_run_options(add)
    _add_verdict_options(add)

    add = command(_score, "compare a stored run with transformers")
    add("run", metavar="RUN", type=Path, help="The folder of an earlier run.")
    add_model_options(add)
    add_suite_option(add)

    add_audit_options(command(_audit, "check a trainer's saved rollouts, and name the cause of a mismatch"))

    add = command(_upgrade, "check two servers, and say what changed", serves=True)
    add(
        "--from",
        dest="before",
        metavar="SPEC|URL",
        required=True,
        help="The vLLM that you have: what --vllm or --url takes.",
    )
    add("--to", dest="after", metavar="SPEC|URL", required=True, help="The vLLM that you want, in either form.")
    add_check_options(add)
    _add_verdict_options(add)

    add = command(_diff, "say what changed between two stored runs")
    add("before", metavar="RUN", type=Path, help="The folder of the earlier run.")
    add("after", metavar="RUN", type=Path, help="The folder of the later run.")
    add_client_option(add)
    add_suite_option(add)
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="A new folder for the result as JSON, HTML and Markdown. By default it is only printed.",
    )

    add = command(_trend, "show many nights or releases on one page")
    add(
        "runs",
        metavar="RUN",
        type=Path,
        nargs="+",
        help="The folder of a run, an upgrade, a matrix or an audit, or a folder of such folders, in any order. "
        "A copy needs only its report.json files. Anything else is left out, and named.",
    )
    add(
        "--out",
        metavar="DIR",
        type=Path,
        help="A new or empty folder for report.html, summary.md and trend.json. The default is a new one under ./runs.",
    )

    add = command(_replay, "rerun a finding's stored case")
    add("run", metavar="RUN", type=Path, help="The folder of an earlier run.")
    add(
        "clause",
        metavar="CLAUSE",
        nargs="?",
        help="The clauses to replay, separated by commas. The default is every one that has a finding.",
    )
    add_server_options(add)
    add(
        "--disruptive",
        action="store_true",
        help="With --url: also replay cases that pause, reset or may kill the server. A clause that reloads weights "
        "must be named as well.",
    )
    _add_rerun_options(add)

    add = command(_bisect, "find the first release on which a clause fails", serves=True)
    add(
        "run",
        metavar="RUN",
        type=Path,
        help="The folder of a run that holds the failing case. Its model, variant and server flags are used too.",
    )
    add("clause", metavar="CLAUSE", help="The id of one clause, or `client.NAME`.")
    add(
        "--good",
        metavar="SPEC",
        required=True,
        help="A release on which the clause passes. If it is the newer one, you learn where the fault was fixed.",
    )
    add("--bad", metavar="SPEC", required=True, help="A release of the same package on which it fails.")
    _add_rerun_options(add)

    add = command(_matrix, "check several releases, models and variants", serves=True)
    add(
        "--vllm",
        dest="specs",
        metavar="SPEC",
        action="append",
        help="A vLLM to install and start, as for `run`. It may be repeated. The default is the one installed here.",
    )
    add(
        "--model",
        dest="entries",
        metavar="NAME",
        action="append",
        help="A model to serve, with the same forms and default as for `run`. It may be repeated.",
    )
    add(
        "--variant",
        dest="variants",
        metavar="NAME",
        action="append",
        help="A variant to serve each model in, if it has it. `default`, the default, adds no flags. `all` is every "
        "variant but `sampling-mask` and `trace-replay`, which many releases cannot serve. It may be repeated.",
    )
    add(
        "--ray",
        metavar="ADDRESS",
        help="A running Ray cluster, as `HOST:6379` or `auto`, to run the cells on in place of this machine.",
    )
    add(
        "--baseline",
        metavar="MATRIX",
        type=Path,
        help="The folder of an earlier matrix. Each cell fails only on what got worse since the same cell there or, "
        "after a change of release, the only one with its model and variant. A cell with neither is incomplete.",
    )
    add_reference_options(add)
    add_clause_options(add)
    _add_verdict_options(add)

    add_suite_option(command(_clauses, "list the clauses and their rules"))
    return parser


def _add_verdict_options(add: Callable[..., Any]) -> None:
    add(
        "--strict",
        action="store_true",
        help="Also fail on known faults of vLLM, and on failures that --baseline would excuse. Waivers still apply.",
    )
    add(
        "--workers",
        metavar="N",
        type=_count,
        default=DEFAULT_WORKERS,
        help=f"How many processes send requests. The default is {DEFAULT_WORKERS}.",
    )


def _add_rerun_options(add: Callable[..., Any]) -> None:
    add_model_options(add)
    add_suite_option(add)
    add_own_traffic_options(add)
    add_policy_options(add)
    add_out_option(add)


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


def _display(arguments: argparse.Namespace) -> Log:
    return display_on(sys.stderr, arguments.verbose)


def _conclude(
    arguments: argparse.Namespace,
    report: Report,
    folder: Path,
    details: Callable[[Report, Path], list[str]] = terminal.last_screen,
) -> int:
    room = terminal.room_on(sys.stdout)
    screen = details(report, folder) if arguments.verbose else terminal.report_summary(report, folder, room)
    terminal.show(screen, sys.stdout)
    return EXIT_STATUS[report.verdict]


def _run(arguments: argparse.Namespace) -> int:
    """Check a running server (--url), or install and start one (--vllm). With neither, it starts the vLLM that is
    installed beside this tool."""
    return run_suites(_options(arguments), arguments.workers)


def _score(arguments: argparse.Namespace) -> int:
    """Compare a stored run's logprobs with transformers, later or on another machine, and update its reports. It needs
    no server, and exits with the verdict of the whole run."""
    model = (arguments.model, arguments.models, arguments.reference, arguments.reference_dtype)
    with _display(arguments) as say:
        report = score_run(arguments.run, *model, say, arguments.suites, arguments.max_kl)
    return _conclude(arguments, report, arguments.run)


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
    with _display(arguments) as say:
        run = audit_sources(read_files(arguments.files), options, say)
    return _conclude(arguments, run.report, run.folder.path)


def _upgrade(arguments: argparse.Namespace) -> int:
    """Check two servers one after the other, with the same requests. It fails if the second has a new fault, breaks a
    named client, or cannot be checked where the first could."""
    with _display(arguments) as say:
        run = upgrade(arguments.before, arguments.after, _options(arguments), arguments.workers, say)
    return _conclude(arguments, run.report, run.folder.path.parent, terminal.upgrade_screen)


def _diff(arguments: argparse.Namespace) -> int:
    """Compare two stored runs, or two audits, as `upgrade` compares its two servers. It needs no server."""
    runs, own = [StoredRun.open(arguments.before), StoredRun.open(arguments.after)], load_suites(arguments.suites)
    for run in runs:
        add_missing_harm(run.report)
    stored = [clause.id for run in runs for clause in run.report.clauses]
    clients = (
        resolve_clients(arguments.client, [*stored, *(each.id for each in all_clauses(own))])
        if arguments.client
        else []
    )
    changes = diff(runs[0], runs[1], clients)
    if arguments.out:
        RunFolder(new_folder(arguments.out)).write_changes(changes)
    room = terminal.room_on(sys.stdout)
    screen = terminal.changes_screen(changes) if arguments.verbose else terminal.changes_summary(changes, room)
    terminal.show(screen, sys.stdout)
    return EXIT_STATUS[changes.verdict]


def _trend(arguments: argparse.Namespace) -> int:
    """Show stored runs on one page: what is broken and since when, what is new, and what comes and goes. It exits
    with 0 whenever it has made the page, whatever the runs found."""
    if arguments.server_flags:
        raise ConformanceError("A trend starts no server, so it takes no words after --.")
    trend, folder = write_trend(arguments.runs, arguments.out)
    terminal.show(trend_screen(trend, folder, terminal.room_on(sys.stdout)), sys.stdout)
    return 0


def _replay(arguments: argparse.Namespace) -> int:
    """Send the requests that showed a fault again, to any server with the same tokenizer. It fails if the fault recurs,
    even a known one. With --vllm, the server gets the stored run's variant and flags. The stored run's checkpoints
    and adapters are used, but weights are pushed to a --url only if you give --weights again."""
    run = StoredRun.open_live(arguments.run, "replay")
    if arguments.url is None and arguments.vllm is None:
        raise ConformanceError("Give --url for a running server, or --vllm for a release to install and start.")
    return run_suites(replaying(run, arguments.clause, _options(arguments)), workers=0)


def _bisect(arguments: argparse.Namespace) -> int:
    """Replay one clause on the releases between two, to find the first on which it fails. It exits with 0 once it has
    found that release."""
    run = StoredRun.open_live(arguments.run, "bisect")
    with _display(arguments) as say:
        found = bisect(run, arguments.clause, arguments.good, arguments.bad, _options(arguments), say)
    lines = [f"First bad release: {found.bad}", f"Last good release: {found.good}", f"  {found.symptom}"]
    if found.skipped:
        lines.append(f"It may have begun in one that was skipped: {', '.join(found.skipped)}")
    print("\n".join(map(for_a_log, lines)))
    return 0


def _matrix(arguments: argparse.Namespace) -> int:
    """Check each release with each model and variant, and give one verdict. Each combination is a cell, and the other
    options apply to every cell. Given the same --out again, it resumes."""
    if not arguments.specs and (arguments.ray or find_spec("vllm") is None):
        raise ConformanceError("Give --vllm for each release to check.")
    options = _options(arguments)
    with _display(arguments) as say, ExitStack() as joined:
        runner: Runner = Local(free_gpus(), say)
        if arguments.ray is not None:
            try:
                runner = joined.enter_context(Cluster(arguments.ray, say))
            except NoClusterError as error:
                say(f"error: {without_passwords(error)}")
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
        result = run_matrix(jobs, runner, options, arguments.workers, arguments.seed is not None, say)
    cells, folder, room = result.cells, result.folder, terminal.room_on(sys.stdout)
    screen = terminal.matrix_screen(cells, folder) if options.verbose else terminal.matrix_summary(cells, folder, room)
    terminal.show(screen, sys.stdout)
    return EXIT_STATUS[combined_verdict(cells)]


def _clauses(arguments: argparse.Namespace) -> int:
    """List the clauses. Each has its id, its harm (silent, loud or cosmetic) and its rule."""
    clauses = in_listing_order([*all_clauses(load_suites(arguments.suites)), *map(client_clause, shipped())])
    clauses += [each.clause() for each in INSPECTORS]
    width = max(len(each.id) for each in clauses)
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for each in clauses:
        start = f"{each.id:{width}}  {each.harm or '-':8}  "
        print(textwrap.fill(each.rule, columns, initial_indent=start, subsequent_indent=" " * len(start)))
    return 0
