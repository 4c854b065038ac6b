"""The flags of a run, shared by the command line and pytest."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_conformance.auditing.options import MODES, PRECISIONS, USUAL_NOISE
from vllm_conformance.options import PROFILES
from vllm_conformance.reference.launch import DEVICES, DTYPES, is_device

_PROFILE_HELP = "quick (default); deep adds long rollouts, large groups and crowds; nightly is deep with far more cases"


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


def add_suite_option(add: Callable[..., Any]) -> None:
    summary = "a file or folder with clauses of your own; may be repeated"
    add("--suite", dest="suites", metavar="PATH", type=_suite, action="append", default=[], help=summary)


def add_own_traffic_options(add: Callable[..., Any]) -> None:
    add("--prompts", metavar="FILE", help="your own prompts to send too: JSON Lines of token_ids, prompt or messages")
    add("--sampling", metavar="JSON", help="your sampling settings for them: a JSON object, or a file that holds one")


def add_policy_options(add: Callable[..., Any]) -> None:
    checkpoints = "checkpoints to push to the server; auto derives them from --model; may be repeated"
    add("--weights", metavar="auto|DIR", action="append", help=checkpoints)
    adapters = "LoRA adapters to load or, if NAME is served already, to check; may be repeated"
    add("--adapter", dest="adapters", metavar="auto|NAME=DIR", action="append", help=adapters)


def add_check_options(add: Callable[..., Any]) -> None:
    """Those that do not say which server."""
    add_model_options(add)
    add("--variant", metavar="NAME", help="one of the ways to serve the model that its entry names")
    add_clause_options(add)


def add_clause_options(add: Callable[..., Any]) -> None:
    """Those that say neither which server nor which model."""
    add_client_option(add)
    add_suite_option(add)
    add_own_traffic_options(add)
    add_policy_options(add)
    add("--waivers", metavar="FILE", type=Path, help="findings that your team accepts")
    add("--profile", type=str.lower, choices=list(PROFILES), default="quick", help=_PROFILE_HELP)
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
    add("--reference-dtype", choices=DTYPES, default="auto", help="default: float32 if it fits")
    add("--max-kl", metavar="X", type=_positive, help="also fail if the rollouts' KL from the reference is above this")


def add_audit_options(add: Callable[..., Any]) -> None:
    add(
        "files",
        metavar="FILE",
        nargs="+",
        type=Path,
        help="saved rollouts: our JSONL, or vime's, slime's, prime-rl's or NeMo-RL's",
    )
    checkpoint = "the checkpoint that should have generated them; repeat it with others that may have"
    add("--model", dest="checkpoints", metavar="NAME|HF_ID|FOLDER", action="append", required=True, help=checkpoint)
    add(
        "--sampling",
        metavar="JSON",
        help="the sampling settings, where a rollout states none: a JSON object, or a file",
    )
    mode = "the engine's (default: the one that the file's trainer asks for, else raw_logprobs)"
    add("--logprobs-mode", type=str.lower, choices=list(MODES), help=mode)
    add(
        "--precision",
        type=str.lower,
        choices=list(PRECISIONS),
        default="bfloat16",
        help="the engine's (default: bfloat16)",
    )
    noise = f"how far the engine's logprobs may move from batch to batch (default: {USUAL_NOISE}; 0 if batch-invariant)"
    add("--noise", metavar="NATS", type=float, default=USUAL_NOISE, help=noise)
    add("--budget", metavar="MINUTES", type=_positive, help="score a random sample that takes about this long")
    add("--seed", metavar="N", type=int, default=0, help="seed of that sample (default: 0)")
    add_reference_options(add)
    add("--waivers", metavar="FILE", type=Path, help="findings that your team accepts")
    add("--baseline", metavar="RUN", type=Path, help="an earlier audit: fail only on what got worse since")
    add("--out", metavar="DIR", type=Path, help="the run folder, new or empty (default: a new one under ./runs)")


def _suite(text: str) -> Path:
    if not text.strip():  # An unset variable would otherwise mean every file in this directory.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser().absolute()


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
