"""What an audit takes for the server: the model's facts, and what the user or the file's format states."""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm_conformance.auditing.options import MODES, PRECISIONS, AuditOptions
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.target import Target
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.own_traffic.settings import checked_settings
from vllm_conformance.reference.reference import absent_features
from vllm_conformance.rollout_files.fields import UnreadableError
from vllm_conformance.rollout_files.sampling import stated_sampling
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.model_facts import load_model_facts, model_location
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.dialect import Dialect

_VLLM_DEFAULT = "raw_logprobs"
_TRAINERS_MODES = dict.fromkeys(("vime", "slime", "prime-rl", "NeMo-RL"), "processed_logprobs")
_NO_LIMIT = 2**31
_ROUTING = ("routed_experts", "routing_replay")


def stated_mode(options: AuditOptions, trainer: str | None) -> tuple[str, str]:
    """The logprobs mode, and how it is known."""
    if options.logprobs_mode:
        return options.logprobs_mode, "given with --logprobs-mode"
    if trainer in _TRAINERS_MODES:
        return _TRAINERS_MODES[trainer], f"assumed, since {trainer} asks for it; --logprobs-mode states another"
    return _VLLM_DEFAULT, "assumed, since it is vLLM's default; --logprobs-mode states another"


def require_one_mode(options: AuditOptions, formats: Iterable[str]) -> None:
    if len(assumed := {stated_mode(options, each)[0]: each for each in sorted(formats)}) > 1:
        told = " and ".join(f"{mode} for {name}'s format" for mode, name in assumed.items())
        raise ConformanceError(f"The files would be taken as {told}. Give --logprobs-mode, or audit them one by one.")


def checked_sampling(given: dict[str, Any] | None) -> dict[str, Any] | None:
    """As a line's own settings are checked. But these were typed, so an unknown key is refused as a typo."""
    try:
        settings = stated_sampling(given, "--sampling")
    except UnreadableError as error:
        raise ConformanceError(f"{error}.") from error
    checked_settings((given or {}) | (settings or {}))
    return settings


def target_of(entries: Sequence[ModelEntry], options: AuditOptions, mode: str, say: Say) -> Target:
    facts, *others = (load_model_facts(entry, [], say) for entry in entries)
    first, precision = entries[0], PRECISIONS[options.precision]
    for entry, theirs in zip(entries[1:], others, strict=True):
        if theirs.vocab_size != facts.vocab_size:
            raise ConformanceError(
                f"{entry.name} has a vocabulary of {theirs.vocab_size:,}, and {first.name} one of "
                f"{facts.vocab_size:,}. Every --model must be a checkpoint of the same model."
            )
    return Target(
        url="",
        served_name=first.name,
        version=None,
        context_length=_NO_LIMIT,
        block_size=16,
        max_logprobs=0,
        max_choices=1,
        dialect=Dialect(usage=False, stop_reason=False),
        mode=MODES[mode],
        mode_detected=True,
        declared_mode=mode,
        absent=absent_features(facts, "cpu")
        | dict.fromkeys(() if facts.moe else _ROUTING, Irrelevant(f"{first.name} has no experts")),
        model=facts,
        text_ids=[],
        words=[],
        chat_frame=None,
        tolerance=Tolerance.from_noise(options.noise, precision.dtype, facts.moe, first.tolerance),
        seconds_per_token=0.0,
        frontend="audit",
        model_location=model_location(first),
        model_revision=first.revision,
        max_kl=options.max_kl,
        precision=precision,
    )
