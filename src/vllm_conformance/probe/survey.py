"""Runs every probe, in the order in which they depend on each other."""

import time
from dataclasses import replace

from packaging.version import Version

from vllm_conformance.checks.mode import detect_mode, mode_variants
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import LogprobsMode, Target, release_of
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.errors import ConformanceError
from vllm_conformance.probe.dialect import probe_dialect
from vllm_conformance.probe.engine import absent_engine_features, prefill_chunk
from vllm_conformance.probe.features import probe_features
from vllm_conformance.probe.noise import probe_noise
from vllm_conformance.probe.precision import probe_precision
from vllm_conformance.probe.reach import Identity
from vllm_conformance.probe.trainer_fields import probe_masks, probe_teacher_and_traces
from vllm_conformance.probe.vocabulary import FEWEST_WORDS, Vocabulary
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

SHORTEST_CONTEXT = 128
_QUANTISED_WIDENING = 3.0
"""A quantised server differs more from itself: a small change can tip a value to the next of its few levels, and the
scales depend on the batch."""


def survey(
    server: Server,
    identity: Identity,
    vocabulary: Vocabulary,
    entry: ModelEntry | None,
    model: ModelFacts | None,
    may_disrupt: bool,
) -> Target:
    if identity.context_length < SHORTEST_CONTEXT:
        raise ConformanceError(
            f"The clauses need a --max-model-len of {SHORTEST_CONTEXT}, not {identity.context_length}."
        )
    if entry and entry.frontend == "rust" and identity.handler != "rust":
        raise ConformanceError(f"{entry.name} is to be served by the Rust frontend, but another one answers.")
    has_tokenizer = vocabulary.server_has_tokenizer and not identity.setting("model_config", "skip_tokenizer_init")
    for_masks = probe_masks(server, identity, vocabulary.words[0].id)
    # Sampling under speculation kills only model runner V1, which returns no masks.
    may_die_sampling = identity.may_be_on_a_cpu and "sampling_mask" in for_masks
    features = probe_features(server, vocabulary, has_tokenizer, may_die_sampling)
    # Where the probes have to force a token, the release may be one that leaks masks.
    server.masks_alone = True
    server.dialect = probe_dialect(server, vocabulary, features, identity.handler)

    logprobs = min(5, features.max_logprobs)
    started, tokens_before = time.monotonic(), server.tokens_spent
    noise = probe_noise(server, vocabulary.text_ids, logprobs)
    seconds_per_token = (time.monotonic() - started) / (server.tokens_spent - tokens_before)
    variants = mode_variants(
        Request("generate", vocabulary.text_ids[:4]), vocabulary.words[0], logprobs, "logit_bias" not in features.absent
    )
    mode = detect_mode(server.send(variants))

    frame = features.chat_frame if identity.handler != "dynamo" else None
    in_frame = {*frame.ids_before, *frame.ids_after} if frame else set()
    # Penalty checks need words that the chat template does not already put in the prompt.
    fresh_words = [word for word in vocabulary.words if word.id not in in_frame]
    precision = probe_precision(identity, model, entry)
    moe = model.moe if model else None
    tolerance = Tolerance.from_noise(noise, precision.dtype, moe, entry.tolerance if entry else {})
    absent = for_masks | features.absent | absent_engine_features(identity, features.replies, model, may_disrupt)
    if model is None:
        absent["model_facts"] = "the model's vocabulary and EOS ids are unknown; give --model"
    if mode and mode.logits:
        absent["normalised_logprobs"] = Irrelevant("the server returns logits")
    absent |= _unsafe_features(release_of(identity.version), may_disrupt)
    target = Target(
        url=server.connection.url,
        served_name=identity.served_name,
        version=identity.version,
        context_length=identity.context_length,
        block_size=identity.block_size,
        max_logprobs=features.max_logprobs,
        max_choices=features.max_choices,
        dialect=server.dialect,
        mode=mode or LogprobsMode(),
        mode_detected=mode is not None,
        declared_mode=identity.setting("model_config", "logprobs_mode"),
        absent=absent,
        model=model,
        text_ids=vocabulary.text_ids,
        words=fresh_words if len(fresh_words) >= FEWEST_WORDS else vocabulary.words,
        chat_frame=frame,
        tolerance=replace(tolerance, widening=_QUANTISED_WIDENING) if precision.quantised else tolerance,
        seconds_per_token=seconds_per_token,
        output_cap=_output_cap(identity, model),
        prefill_chunk=prefill_chunk(identity),
        cache_blocks=identity.cache_number("num_gpu_blocks"),
        frontend=identity.frontend,
        on_a_cpu=identity.device == "cpu",
        precision=precision,
    )
    return probe_teacher_and_traces(server, identity, target)


def _unsafe_features(release: Version | None, may_disrupt: bool) -> dict[str, str]:
    """A server whose version is no vLLM release counts as an old one."""
    unsafe = {}
    for feature, parameter, fixed in [
        ("chosen_ids", "logprob_token_ids", "0.34"),
        ("batched_masks", "allowed_token_ids", "0.31"),
    ]:
        if not (may_disrupt or (release and release >= Version(fixed))):
            unsafe[feature] = f"before {fixed}, {parameter} can spoil other users' requests; give --disruptive"
    if release and release < Version("0.22"):
        unsafe["chosen_ids"] = "before 0.22, logprob_token_ids kills an engine that runs without Triton"
    return unsafe


def _output_cap(identity: Identity, model: ModelFacts | None) -> int | None:
    override = identity.setting("model_config", "override_generation_config") or {}
    cap = override.get("max_new_tokens") or (model and model.sampling_defaults.get("max_tokens"))
    return int(cap) if isinstance(cap, int | float) else None
