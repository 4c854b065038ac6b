"""The arguments and environment of `vllm serve` and `vllm-router`, as pure functions."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from uv import find_uv_bin

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.install import Installation
from vllm_conformance.wire.address import without_passwords

HOST = "127.0.0.1"
MASK = "***"

_Options = dict[str, list[str]]  # a flag's plain name, and every word that was written for it

_RESERVED = ("host", "port", "uds", "ssl-certfile", "ssl-keyfile", "headless", "grpc")
_SECRET = ("api-key", "hf-token")
SHRINKING = (
    *("quantization", "cpu-offload-gb", "offload-group-size", "load-format", "hf-overrides"),
    *("language-model-only", "limit-mm-per-prompt"),
)
"""With one of these flags, a server may hold far less than the checkpoint."""
_SHORT_NAMES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpb": "data-parallel-backend",
    "n": "nnodes",
    "q": "quantization",
}
_KNOWN = {
    *(*_RESERVED, *_SECRET, *SHRINKING, *_SHORT_NAMES.values()),
    *("config", "device-ids", "distributed-executor-backend", "gpu-memory-utilization"),
    *("revision", "served-model-name", "max-model-len", "enforce-eager"),
    *("enable-scale-out", "enable-sleep-mode", "enable-return-routed-experts", "enable-prefix-caching"),
}
"""The flags that we read or set, which must be recognised by any prefix, as argparse does."""
_CPU_CONTEXT = 2048  # a model's full context seldom fits the small KV cache below
_CPU_THREADS = 8
_ROUTED_SERVERS = 2
_SHARED_MEMORY = 0.8  # of a GPU, for all the workers on it
_ROUTER_PATIENCE_SECONDS = 86400  # it starts before its workers, and we judge whether those are stuck


def check_flags(flags: Sequence[str]) -> None:
    """Refuse flags that would put the server out of our reach."""
    for name in _options(flags).keys() & _RESERVED:
        raise ConformanceError(
            f"Remove the server flag --{name}: the server is started for plain HTTP on a free loopback port. "
            "To choose that yourself, start the server and give its --url."
        )


def serve_arguments(
    installation: Installation,
    entry: ModelEntry,
    facts: ModelFacts,
    extra_flags: Sequence[str],
    *,
    location: str,
    port: int,
) -> list[str]:
    """The words after `vllm serve`. The user's flags replace the entry's, which replace ours."""
    check_flags(entry.flags)
    check_flags(extra_flags)
    given = _options(entry.flags) | _options(extra_flags)
    release = tuple(int(number) for number in re.findall(r"\d+", installation.version)[:2])

    ours = []
    if entry.on_hub and entry.revision:
        ours += ["--revision", entry.revision]  # the tokenizer follows it
    if entry.miniature or entry.on_hub:
        # Else a miniature, or any model when offline, is named by a path that differs between machines.
        ours += ["--served-model-name", entry.source if entry.on_hub else entry.name]
    if release >= (0, 30):
        ours += ["--enable-scale-out"]
    if installation.cpu:
        ours += ["--enforce-eager"]
        if (facts.context_length or 0) > _CPU_CONTEXT:
            ours += ["--max-model-len", str(_CPU_CONTEXT)]
    else:
        ours += ["--enable-sleep-mode"]  # Without it /sleep answers 200 and offloads nothing. A CPU build refuses it.
    if facts.moe and _can_return_routing(release, installation.cpu, given):
        ours += ["--enable-return-routed-experts"]
    flags = [word for words in (_options(ours) | given).values() for word in words]
    return [location, *flags, "--host", HOST, "--port", str(port)]


def overridden(flags: Sequence[str], by: Sequence[str]) -> list[str]:
    return [word for words in (_options(flags) | _options(by)).values() for word in words]


def _can_return_routing(release: tuple[int, ...], cpu: bool, given: _Options) -> bool:
    if cpu:
        return release == (0, 30)  # later ones need a model runner that CPU builds lack
    if release < (0, 22):
        return False  # generate has no routing yet
    split = any(
        _values(given.get(f"{kind}-parallel-size", [])) not in ([], ["1"])
        for kind in ("pipeline", "decode-context", "prefill-context")
    )
    uncached = any(word.startswith("--no") for word in given.get("enable-prefix-caching", []))
    return not split and not (uncached and release >= (0, 31))


def serve_environment(
    installation: Installation, entry: ModelEntry, inherited: Mapping[str, str], *, cores: int
) -> dict[str, str]:
    """The server's environment. A variable that the user has set keeps its value."""
    ours = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONSAFEPATH": "1",  # its `python -m` children must not import a checkout in the current directory
    }
    if installation.cpu:
        ours |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_HOST_IP": HOST,
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # One core is left for the frontend and for us: OpenMP threads that share a core spin on each other.
            "OMP_NUM_THREADS": str(1 if entry.miniature else max(1, min(cores - 1, _CPU_THREADS))),
            "TORCHDYNAMO_DISABLE": "1",  # else the first request compiles for half a minute
        }
    # These two could put another vLLM in place of the one that was asked for.
    kept = {name: value for name, value in inherited.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    # In an environment that uv made, /server_info fails unless it can run uv.
    folders = [installation.executable.parent, inherited.get("PATH", os.defpath), Path(find_uv_bin()).parent]
    search_path = os.pathsep.join(map(str, folders))
    return ours | kept | {"PATH": search_path}


def servers_of(entry: ModelEntry) -> int:
    """How many times `vllm serve` is started for it."""
    return _ROUTED_SERVERS if entry.frontend == "router" else 1


def parallel_size(flags: Sequence[str], kind: str) -> int:
    given = flag_values(flags, f"{kind}-parallel-size")
    return int(given[0]) if given and given[0].isdecimal() else 1


def gpus_needed(entry: ModelEntry, flags: Sequence[str]) -> int:
    """By one server of a GPU build."""
    sizes = (parallel_size(flags, kind) for kind in ("tensor", "pipeline", "data", "prefill-context"))
    return max(entry.gpus, math.prod(sizes), 1)


def sizes_are_known(flags: Sequence[str]) -> bool:
    """Whether `gpus_needed` is what this machine must give: a file may hold the sizes, or other machines help."""
    on_ray = any(flag_values(flags, f"{name}-backend") == ["ray"] for name in ("distributed-executor", "data-parallel"))
    return not (on_ray or has_flag(flags, "config", "nnodes", "data-parallel-size-local"))


def device_ids(flags: Sequence[str]) -> list[str]:
    """Each is a UUID, or a place among the visible GPUs. vLLM ignores them when Ray places its workers."""
    if flag_values(flags, "distributed-executor-backend") == ["ray"]:
        return []
    return [each.strip() for value in flag_values(flags, "device-ids") for each in value.split(",")]


def share_gpus(
    entry: ModelEntry, flags: Sequence[str], gpus: Sequence[str], workers: int, each: int | None = None
) -> list[str] | None:
    """Each worker's CUDA_VISIBLE_DEVICES, or None if there are too few GPUs for a set each."""
    each = each or gpus_needed(entry, flags)
    if len(gpus) < each * workers:
        return None
    return [",".join(gpus[nth * each : (nth + 1) * each]) for nth in range(workers)]


def share_memory(flags: Sequence[str], workers: int) -> list[str]:
    """The flags that let several workers fit the same GPUs, unless the user has seen to that."""
    given = flag_values(flags, "gpu-memory-utilization")
    return [] if given else ["--gpu-memory-utilization", f"{_SHARED_MEMORY / workers:g}"]


def memory_fraction(flags: Sequence[str]) -> float:
    """The most that a server takes of each GPU."""
    try:
        return float(flag_values(flags, "gpu-memory-utilization")[0])
    except (IndexError, ValueError):
        return 1.0


def has_dummy_weights(flags: Sequence[str]) -> bool:
    return flag_values(flags, "load-format") == ["dummy"]


def at_given_revision(entry: ModelEntry, flags: Sequence[str]) -> ModelEntry:
    return replace(entry, revision=next(iter(flag_values(flags, "revision")), entry.revision))


def router_arguments(worker_urls: Sequence[str], *, port: int, metrics_port: int) -> list[str]:
    """The words after `vllm-router`: the policy that trainers use, and otherwise its defaults."""
    return [
        *("--policy", "consistent_hash", "--worker-urls", *worker_urls),
        *("--worker-startup-check-interval", "1", "--worker-startup-timeout-secs", str(_ROUTER_PATIENCE_SECONDS)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics_port), "--host", HOST, "--port", str(port)),
    ]


def router_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    """It would send even its loopback requests to a proxy."""
    kept = {name: value for name, value in inherited.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    return kept | {"NO_PROXY": HOST, "no_proxy": HOST, "PYTHONUNBUFFERED": "1"}


def flag_values(flags: Sequence[str], name: str) -> list[str]:
    """The values that follow `--name`, however it is spelt."""
    return _values(_options(flags).get(name, []))


def has_flag(flags: Sequence[str], *names: str) -> bool:
    """Any of them, with or without `no-`."""
    return not _options(flags).keys().isdisjoint(names)


def secrets(flags: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Every key and token that must stay out of logs and reports."""
    found = [value for name in _SECRET for value in flag_values(flags, name)]
    return [secret for secret in (*found, environment.get("VLLM_API_KEY"), environment.get("HF_TOKEN")) if secret]


def masked(arguments: Sequence[str]) -> list[str]:
    """The arguments with the value of each secret flag hidden, and the credentials of each URL."""
    shown, hiding = [], False
    for word in arguments:
        flag, equals, value = "", "", word
        if name := _flag_name(word):
            hiding = name in _SECRET
            flag, equals, value = word.partition("=")
        shown.append(flag + equals + (MASK if hiding and value else without_passwords(value)))
    return shown


def _options(flags: Sequence[str]) -> _Options:
    options: _Options = {}
    name = None
    for word in flags:
        name = _flag_name(word) or name
        if name is None:
            raise ConformanceError(f"Server flags must begin with a flag such as --max-model-len, not {word!r}.")
        options.setdefault(name, []).append(word)
    return options


def _flag_name(word: str) -> str | None:
    """One name for all of a flag's spellings, or None for a value (which may be a negative number)."""
    match = re.match(r"--?([A-Za-z][^=\s]*)(=|$)", word)
    if not match:
        return None
    name = match[1].replace("_", "-").removeprefix("no-")
    if name in _SHORT_NAMES or not word.startswith("--"):
        return _SHORT_NAMES.get(name, name)
    completions = [known for known in _KNOWN if known.startswith(name)]
    return completions[0] if len(completions) == 1 else name


def _values(words: Sequence[str]) -> list[str]:
    """The values of the flag's last use, which is the one that argparse keeps."""
    values: list[str] = []
    for word in words:
        if _flag_name(word):
            values = [word.partition("=")[2]] if "=" in word else []
        else:
            values.append(word)
    return values
