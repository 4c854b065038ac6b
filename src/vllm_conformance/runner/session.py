"""Runs the suites in a pytest session that nothing in the user's project can configure."""

import os
import sys
from contextlib import suppress

import pytest

from vllm_conformance.errors import ConformanceError
from vllm_conformance.options import RunOptions
from vllm_conformance.progress.display import Log, display_on
from vllm_conformance.resources import DATA_ROOT, SUITES
from vllm_conformance.results.report import EXIT_STATUS
from vllm_conformance.runner.controller import Controller, take_control
from vllm_conformance.servers.cache import cache_folder

DEFAULT_WORKERS = 4


class _Handover:
    def __init__(self, options: RunOptions, display: Log) -> None:
        self._options, self._display = options, display
        self.controller: Controller | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self.controller = take_control(config, self._options, self._display)


def run_suites(options: RunOptions, workers: int = DEFAULT_WORKERS, display: Log | None = None) -> int:
    """Returns the exit status: 0 pass, 1 fail, 2 incomplete."""
    for variable in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(variable, None)
    # Workers are started with `python -c`, which would import from the current directory first.
    os.environ["PYTHONSAFEPATH"] = "1"
    with suppress(ConformanceError):  # Without a cache, Hypothesis keeps its own in the current directory.
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache_folder("hypothesis")))
    arguments = [
        str(SUITES),
        *("-c", os.devnull, f"--rootdir={DATA_ROOT}", f"--confcutdir={DATA_ROOT}", "--disable-plugin-autoload"),
        *("-p", "xdist.plugin", "-p", "no:cacheprovider", "-p", "no:terminal", "-p", "no:logging"),
        *("--assert=plain", "--capture=no", "--import-mode=importlib", f"--numprocesses={workers}"),
        "--maxschedchunk=1",
    ]
    with display or display_on(sys.stderr, options.verbose) as shown:
        pytest.main(arguments, plugins=[handover := _Handover(options, shown)])
    return handover.controller.exit_status if handover.controller else EXIT_STATUS["incomplete"]
