"""The options of a run, shared by the command line and pytest."""

import argparse
import math
import secrets
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.launch import DEVICES, is_device
from vllm_conformance.servers.command import masked
from vllm_conformance.wire.address import base_url, without_passwords

PROFILES = {"quick": 1, "nightly": 20}
"""A profile is a token budget: how many times its quick share each scenario may spend."""


@dataclass(frozen=True)
class RunOptions:
    url: str | None = None
    vllm: str | None = None
    model: str | None = None
    models: Path | None = None
    variant: str | None = None
    render_url: str | None = None
    worker_urls: list[str] = field(default_factory=list)
    reference: str = "auto"
    reference_dtype: str = "auto"
    profile: str = "quick"
    seed: int = 0
    only: list[str] = field(default_factory=list)
    budget: float | None = None
    timeout: float | None = None
    out: Path | None = None
    disruptive: bool = False
    strict: bool = False
    server_flags: list[str] = field(default_factory=list)
    clients: list[str] = field(default_factory=list)
    waivers: Path | None = None
    baseline: Path | None = None
    failures: Path | None = None
    same_cases: bool = False
    """Send all the baseline's cases in place of fresh ones."""
    replay: Path | None = None
    """A run whose stored cases for the clauses of `only` are all that is sent."""
    command: str = field(default_factory=lambda: _command_line())

    @property
    def nightly(self) -> bool:
        return self.profile == "nightly"

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace, *, strict: bool, server_flags: list[str]) -> Self:
        if arguments.url is not None and arguments.vllm is not None:
            raise ConformanceError("Give --url for a running server or --vllm for one to start, not both.")
        if arguments.url is not None and server_flags:
            raise ConformanceError("Server flags need a server that this run starts (--vllm), not --url.")
        if arguments.url is None and (arguments.render_url or arguments.worker_url):
            raise ConformanceError("--render-url and --worker-url go with --url. With --vllm, the entry starts them.")
        if arguments.url is not None and arguments.variant and not arguments.model:
            raise ConformanceError("--variant names a variant of an entry, so with --url it needs --model.")
        for name in ("url", "vllm", "model"):
            if (value := getattr(arguments, name)) is not None and not value.strip():
                raise ConformanceError(f"--{name} is empty.")
        named = (
            "url",
            "vllm",
            "model",
            "models",
            "profile",
            "budget",
            "timeout",
            "out",
            "disruptive",
            "variant",
            "reference",
            "reference_dtype",
        )
        return cls(
            **{name: getattr(arguments, name) for name in named},
            seed=secrets.randbelow(10**6) if arguments.seed is None else arguments.seed,
            only=arguments.only or [],
            clients=arguments.client or [],
            waivers=arguments.waivers,
            baseline=arguments.baseline,
            failures=arguments.failures,
            render_url=arguments.render_url and base_url(arguments.render_url),
            worker_urls=[base_url(url) for url in arguments.worker_url or ()],
            strict=strict,
            server_flags=server_flags,
        )


def _command_line() -> str:
    program = "pytest" if "pytest" in sys.argv[0] else "vllm-conformance"
    return without_passwords(shlex.join([program, *masked(sys.argv[1:])]))


def add_run_options(add: Callable[..., Any]) -> None:
    """`--strict` is left to the caller, since pytest has a flag of that name."""
    add_server_options(add)
    add("--baseline", metavar="RUN", type=Path, help="an earlier run: fail only on what got worse since")
    add_check_options(add)


def add_server_options(add: Callable[..., Any]) -> None:
    add("--url", help="a running server: URL, URL/v1 or host:port; its API key is read from VLLM_API_KEY")
    add("--vllm", metavar="SPEC", help="a vLLM to install and start: version, pip requirement, wheel or environment")
    add("--render-url", metavar="URL", help="with --url: a `vllm launch render` server for the same model")
    add("--worker-url", metavar="URL", action="append", help="with a router's --url: a server behind it; repeat it")


def add_client_option(add: Callable[..., Any]) -> None:
    add("--client", metavar="NAME|FILE", action="append", help="a client that must not break; may be repeated")


def add_check_options(add: Callable[..., Any]) -> None:
    """Those that do not say which server."""
    add_model_options(add)
    add("--variant", metavar="NAME", help="one of the ways to serve the model that its entry names")
    add_clause_options(add)


def add_clause_options(add: Callable[..., Any]) -> None:
    """Those that say neither which server nor which model."""
    add_client_option(add)
    add("--waivers", metavar="FILE", type=Path, help="findings that your team accepts")
    add("--profile", type=str.lower, choices=list(PROFILES), default="quick", help="token budget (default: quick)")
    add("--seed", metavar="N", type=int, help="seed of the drawn cases (default: a fresh one)")
    add("--only", metavar="CLAUSE|FAMILY", action="append", help="run only these; may be repeated")
    add("--budget", metavar="MINUTES", type=_positive, help="send only fixed cases after this long; nightly fills it")
    add("--failures", metavar="DIR", type=Path, help="where nightly runs keep failing cases (default: in the cache)")
    add("--timeout", metavar="SECONDS", type=_positive, help="a reply this late means a hang (default: by speed)")
    add("--disruptive", action="store_true", help="with --url: also send what can harm the server's other users")
    add("--out", metavar="DIR", type=Path, help="the run folder, new or empty (default: a new one under ./runs)")


def add_model_options(add: Callable[..., Any]) -> None:
    add("--model", metavar="NAME|HF_ID|FOLDER", help="the model to serve or, for a running server, the one it serves")
    add_reference_options(add)


def add_reference_options(add: Callable[..., Any]) -> None:
    add("--models", metavar="FILE", type=Path, help="entries to add to the built-in models.yaml")
    add(
        "--reference",
        metavar="auto|off|DEVICE",
        type=_device,
        default="auto",
        help=f"where transformers runs: {DEVICES}",
    )
    add(
        "--reference-dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="default: float32 if it fits"
    )


def _device(text: str) -> str:
    device = text.strip() if "{" in text else text.strip().lower()
    if not is_device(device):
        raise argparse.ArgumentTypeError(f"{text!r} is none of {DEVICES}")
    return device


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number
