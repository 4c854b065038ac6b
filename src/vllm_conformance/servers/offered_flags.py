"""The flags that a release's `vllm serve` offers, from its help."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from vllm_conformance.files import replace_file
from vllm_conformance.servers.cache import cache_folder, cache_key
from vllm_conformance.servers.install import Installation
from vllm_conformance.servers.process import ProcessGroup

_PATIENCE_SECONDS = 120
_FLAG = re.compile(r"  (?:-\w+(?: \S+)?, )?(--[\w-]+)(?: (\{\S+\}|[^\s,]+)( \[\S+ \.\.\.\])?)?")


@contextmanager
def listing_flags(installation: Installation, environment: Mapping[str, str]) -> Iterator[Callable[[], dict[str, str]]]:
    """Yields what waits for the list. The help takes as long as vLLM's import, so it runs beside the server's start,
    and once for each build."""
    key = cache_key(installation.executable, installation.version, installation.executable.stat().st_mtime_ns)
    path = cache_folder("flags") / f"{key}.json"
    if path.exists():
        yield lambda: dict(json.loads(path.read_bytes()))
        return
    lines: list[str] = []

    def wait() -> dict[str, str]:
        ended_well = process.wait(_PATIENCE_SECONDS) == 0
        process.stop()
        if flags := parse_help(lines) if ended_well else {}:
            with suppress(OSError):
                replace_file(path, json.dumps(flags).encode())
        return flags

    words = [str(installation.executable), "serve", "--help=all"]
    with ProcessGroup(words, env={**environment, "NO_COLOR": "1"}, on_line=lines.append) as process:
        yield wait


def parse_help(lines: Iterable[str]) -> dict[str, str]:
    flags = {}
    for name, value, more in (match.groups() for line in lines if (match := _FLAG.match(line))):
        if value and value.startswith("{"):
            flags[name] = " or ".join(sorted(value.strip("{}").split(",")))
        else:
            flags[name] = "values" if more else "a value" if value else "a switch"
    return flags
