"""The options of a run: one object, which is passed down."""

import argparse
import os
import secrets
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vllm_conformance.contract.clause import names_in
from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.command import masked
from vllm_conformance.servers.spec import Spec
from vllm_conformance.wire import strict_json
from vllm_conformance.wire.address import base_url
from vllm_conformance.yaml_document import read_text

AUTO = "auto"
PROFILES = {"quick": 1, "deep": 1, "nightly": 20}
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
    command: str = field(default_factory=lambda: command_line())
    suites: list[Path] = field(default_factory=list)
    max_kl: float | None = None
    prompts: Path | None = None
    sampling: dict[str, Any] | None = None
    weights: list[str] = field(default_factory=list)
    """Each is `auto` or an absolute folder."""
    adapters: list[str] = field(default_factory=list)
    """Each is `auto` or `NAME=FOLDER`."""
    verbose: bool = False

    def __post_init__(self) -> None:
        if self.vllm is not None:
            object.__setattr__(self, "vllm", Spec(self.vllm))

    @property
    def nightly(self) -> bool:
        return self.profile == "nightly"

    @property
    def deep(self) -> bool:
        """Whether rollouts of a trainer's size are wanted: by the profile, or by naming their clauses."""
        named = names_in(self.only) - {"rollout.own-traffic"}  # Its sizes are the user's.
        return self.profile != "quick" or any(name.partition(".")[0] == "rollout" for name in named)

    @property
    def replay_options(self) -> list[str]:
        """What `replay` needs to judge a case as this run did, and the settings of a report do not show."""
        given: list[tuple[str, object]] = [
            ("--vllm", sys.prefix if self.url is None and self.vllm is None else None),
            ("--models", self.models),
            ("--reference", self.reference if self.reference not in (AUTO, "off") else None),
            ("--reference-dtype", self.reference_dtype if self.reference_dtype != AUTO else None),
            ("--render-url", self.render_url),
            *(("--worker-url", each) for each in self.worker_urls),
            *(("--weights", each) for each in self.weights if self.url is not None),
        ]
        words = [word for flag, value in given if value is not None for word in (flag, str(value))]
        return words + ["--disruptive"] * (self.disruptive and self.url is not None)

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
            "max_kl",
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
            suites=getattr(arguments, "suites", None) or [],
            server_flags=server_flags,
            prompts=_prompts_path(getattr(arguments, "prompts", None)),
            sampling=read_sampling(getattr(arguments, "sampling", None)),
            weights=_weights(getattr(arguments, "weights", None) or []),
            adapters=getattr(arguments, "adapters", None) or [],
            verbose=getattr(arguments, "verbose", 0) > 0,  # pytest's own counts, and its -q counts down.
        )


def _path(given: str) -> Path:
    return Path(os.path.expanduser(given))  # noqa: PTH111 (pathlib's raises on an unknown user)


def _prompts_path(given: str | None) -> Path | None:
    if given is not None and not given.strip():
        raise ConformanceError("--prompts is empty.")
    return None if given is None else _path(given).absolute()


def _weights(given: list[str]) -> list[str]:
    if not all(map(str.strip, given)):
        raise ConformanceError("--weights is empty. Give auto, or a checkpoint's folder.")
    return list(dict.fromkeys(AUTO if each.strip().lower() == AUTO else str(_path(each).absolute()) for each in given))


def read_sampling(given: str | None) -> dict[str, Any] | None:
    """A JSON object, or the name of a file that holds one."""
    if given is None:
        return None
    path = _path(given.removeprefix("@")) if not given.lstrip().startswith("{") else None
    example = """as in --sampling '{"temperature": 0.7, "max_tokens": 1024}'"""
    if path and not (given.strip() and os.access(path, os.F_OK)):
        raise ConformanceError(f"--sampling takes a JSON object or a file that holds one, {example}.")
    try:
        settings = strict_json.loads(read_text(path) if path else given)
    except ValueError as error:
        raise ConformanceError(f"--sampling is not valid JSON ({error}). Write it {example}.") from error
    if not isinstance(settings, dict):
        raise ConformanceError(f"{path} must hold one JSON object, {example}.")
    return settings


def command_line() -> str:
    program = "pytest" if "pytest" in sys.argv[0] else "vllm-conformance"
    return shlex.join([program, *masked(sys.argv[1:])])
