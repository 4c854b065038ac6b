"""Which states the engine can be shown to enter: a cache hit, chunked prefill, preemption, speculation, routing."""

from collections.abc import Sequence

from packaging.version import Version

from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import release_of
from vllm_conformance.probe.reach import Identity
from vllm_conformance.wire import metrics
from vllm_conformance.wire.completion import Reply, completions_of

_ROOM_AFTER_PROMPT = 40


def prefill_chunk(identity: Identity) -> int | None:
    """The most prompt tokens that one step computes."""
    if not identity.setting("scheduler_config", "enable_chunked_prefill"):
        return None
    names = ("max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_token_threshold")
    limits = [identity.setting("scheduler_config", name) for name in names]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def absent_engine_features(
    identity: Identity, replies: Sequence[Reply], model: ModelFacts | None, may_disrupt: bool
) -> dict[str, str]:
    reasons = {
        "prefix_cache": _no_prefix_cache(identity, replies),
        "chunked_prefill": _no_chunked_prefill(identity),
        "small_cache": _no_small_cache(identity, may_disrupt),
        "split_seeded_prompts": _no_split_seeded_prompts(identity),
        "speculation": _no_speculation(identity, replies),
        "routed_experts": _no_routing(identity, replies, model),
        "prompt_logprobs": no_prompt_logprobs(identity),
        "adapter_loading": _no_lora(identity),
        "offload": _no_offload(identity),
        "one_api_process": _several_api_processes(identity),
        "runner_v2": _not_runner_v2(identity),
    }
    return {feature: reason for feature, reason in reasons.items() if reason}


def _no_prefix_cache(identity: Identity, replies: Sequence[Reply]) -> str | None:
    if metrics.cache_config(identity.metrics).get("enable_prefix_caching") == "False":
        return Irrelevant("prefix caching is off")
    if identity.block_size + _ROOM_AFTER_PROMPT > identity.context_length:
        return "no whole KV block fits the context, so nothing is cached; raise --max-model-len"
    counted = metrics.counter(identity.metrics, metrics.CACHE_HITS) is not None
    if not counted and all(reply.cached_tokens is None for reply in replies):
        return "a cache hit would not show: that takes /metrics or --enable-prompt-tokens-details"
    return None


def _no_chunked_prefill(identity: Identity) -> str | None:
    if identity.frontend != "python":
        return "only vLLM's Python frontend shows the engine's prefill budget"
    if not identity.config:
        return "the server shows its prefill budget only with VLLM_SERVER_DEV_MODE=1"
    chunk = prefill_chunk(identity)
    if chunk is None or chunk + _ROOM_AFTER_PROMPT > identity.context_length:
        return "every prompt fits one prefill step; lower --max-num-batched-tokens (--variant chunked)"
    return None


def _no_small_cache(identity: Identity, may_disrupt: bool) -> str | None:
    if identity.handler != "python":
        return "only vLLM's Python frontend shows the size of the KV cache"
    blocks = identity.cache_number("num_gpu_blocks")
    if not blocks or blocks < 3 or blocks * identity.block_size > 2 * identity.context_length:
        return "the KV cache is too large to fill; set --num-gpu-blocks-override (--variant preemption)"
    return None if may_disrupt else "filling the KV cache preempts other users' requests; give --disruptive"


def _no_split_seeded_prompts(identity: Identity) -> str | None:
    release = release_of(identity.version)
    if not identity.may_be_on_a_cpu or (release and release >= Version("0.34")):
        return None
    return "before 0.34, a seeded request whose prefill is cut into chunks kills an engine on a CPU"


def _no_speculation(identity: Identity, replies: Sequence[Reply]) -> str | None:
    drafted = metrics.counter(identity.metrics, metrics.DRAFT_TOKENS)
    shown = drafted is not None
    if identity.handler == "rust":  # It shows the counter whether or not anything drafts.
        refusals = (reply.exchange.response.lower() for reply in replies if reply.exchange.status == 400)
        shown = bool(drafted) or any("speculative" in refusal for refusal in refusals)
    if shown:
        return None
    if metrics.counter(identity.metrics, metrics.RUNNING) is None:
        return "only /metrics would show speculative decoding; start the server without --disable-log-stats"
    return Irrelevant("/metrics shows no speculative decoding (--variant ngram)")


def _no_routing(identity: Identity, replies: Sequence[Reply], model: ModelFacts | None) -> str | None:
    """A server that is configured to send routing is held to it."""
    if (release := release_of(identity.version)) and release < Version("0.22"):
        return Irrelevant("before 0.22, generate returns no routing")
    configured = any(identity.setting(section, "enable_return_routed_experts") for section in identity.config)
    if configured or any(completion.routed_experts is not None for completion in completions_of(replies)):
        return None
    if model and not model.moe:
        return Irrelevant("the model is dense")
    advice = "start the server with" if model else "give --model to tell whether it is an MoE, which needs"
    return f"no routing is returned; {advice} --enable-return-routed-experts"


def shows_lora(identity: Identity) -> bool:
    # The Rust frontend shows that gauge with LoRA and without.
    has_gauge = identity.handler != "rust" and metrics.ADAPTERS in identity.metrics
    return bool(identity.serves_adapters or identity.config.get("lora_config") or has_gauge)


def _no_lora(identity: Identity) -> str | None:
    would_show = identity.handler == "python" and (identity.config or metrics.RUNNING in identity.metrics)
    return "the server was started without --enable-lora" if would_show and not shows_lora(identity) else None


def no_prompt_logprobs(identity: Identity) -> str | None:
    """Sending them one at a time would not do, since anyone's request makes a batch."""
    if shows_lora(identity) and identity.may_be_on_a_cpu:
        return "with --enable-lora, prompt logprobs in a batch kill an engine on a CPU"
    return None


def _no_offload(identity: Identity) -> str | None:
    """/sleep answers 200, and /metrics says `weights_offloaded`, whether or not anything moved."""
    switches = [identity.setting("model_config", name) for name in ("enable_sleep_mode", "enable_cumem_allocator")]
    if any(switches):
        return None
    if identity.device == "cpu":
        return "sleep and wake work, but on a CPU they offload no weights"
    if False in switches:
        return "sleep and wake work, but they offload no weights without --enable-sleep-mode"
    return "sleep and wake work, but the server does not show whether they offload the weights"


def _several_api_processes(identity: Identity) -> str | None:
    count = identity.setting("parallel_config", "_api_process_count")
    # Several processes pool their metrics, which leaves out those of Python itself.
    pooled = (
        identity.handler == "python" and metrics.RUNNING in identity.metrics and "python_info" not in identity.metrics
    )
    several = count > 1 if isinstance(count, int) else pooled
    return "several API processes share the port (--api-server-count, --data-parallel-size)" if several else None


def _not_runner_v2(identity: Identity) -> str | None:
    """No route names the model runner. Unless the environment chooses one, it follows from release and device."""
    release = release_of(identity.version)
    by_default = not (release and release < Version("0.34" if identity.may_be_on_a_cpu else "0.22"))
    uses_v2 = by_default if identity.chooses_runner_v2 is None else identity.chooses_runner_v2
    return None if uses_v2 else "the engine uses model runner V1"
