"""Short plain names for what a run can leave unchecked."""

from typing import NamedTuple


class Topic(NamedTuple):
    name: str
    remedy: str = ""
    """It follows the name wherever the clauses' reason gives it too."""


_WEIGHTS = Topic("the weights", "give --model")
_UPDATES = Topic("weight updates", "give --weights auto")
_UNUSUAL_UPDATES = Topic("weight transfers and bad updates", "give --weights auto")
_ADAPTERS = Topic("LoRA adapters", "give --adapter auto")
_REASONING = Topic("reasoning in chat")
_RENDERING = Topic("the render routes")

OF_FEATURES = {
    "generate": Topic("every route but chat"),
    "reference": _WEIGHTS,
    "model_facts": Topic("the EOS ids", "give --model"),
    "alternatives": Topic("top logprobs, and most of sampling"),
    "sampling": Topic("sampling above temperature 0"),
    "routed_experts": Topic("MoE routing"),
    "routing_replay": Topic("MoE routing against the reference"),
    "disruption": Topic("pause, sleep and other disruptions", "give --disruptive"),
    "dev_routes": Topic("pause, sleep and reset", "VLLM_SERVER_DEV_MODE=1"),
    "checkpoints": _UPDATES,
    "weight_reload": _UPDATES,
    "reload_proof": _UPDATES,
    "deep": Topic("rollouts of a trainer's size", "give --profile deep"),
    "chat": Topic("chat"),
    "chat_template": Topic("the chat template", "give --model"),
    "streams": Topic("streaming"),
    "metrics": Topic("what only /metrics shows"),
    "prefix_cache": Topic("prefix caching"),
    "prompt_logprobs": Topic("prompt logprobs"),
    "logit_bias": Topic("logit_bias, penalties and min_tokens"),
    "greedy": Topic("greedy decoding"),
    "unfiltered": Topic("sampling without top_k"),
    "stop_strings": Topic("stop strings"),
    "tokenize": Topic("what needs /tokenize"),
    "own_traffic": Topic("your own prompts", "give --prompts"),
    "adapters": _ADAPTERS,
    "adapter_loading": Topic("loading adapters"),
    "base_reload": Topic("adapters across a reload"),
    "odd_updates": _UNUSUAL_UPDATES,
    "bad_updates": _UNUSUAL_UPDATES,
    "weight_transfer": _UNUSUAL_UPDATES,
    "gpu_transport": Topic("NCCL and IPC transfers"),
    "weight_versions": Topic("weight versions"),
    "chunked_prefill": Topic("chunked prefill"),
    "small_cache": Topic("preemption"),
    "speculation": Topic("speculative decoding"),
    "abort": Topic("aborts"),
    "offload": Topic("offloading in sleep"),
    "tool_parser": Topic("tool calls"),
    "reasoning": _REASONING,
    "reasoning_parser": _REASONING,
    "render": _RENDERING,
    "derender": Topic("the derender route"),
    "render_server": Topic("a render server"),
    "images": Topic("images"),
    "completions": Topic("the completions route"),
    "n": Topic("n above 1"),
    "min_p": Topic("min_p"),
    "chosen_ids": Topic("logprob_token_ids", "give --disruptive"),
    "batched_masks": Topic("allowed_token_ids in a batch", "give --disruptive"),
    "normalised_logprobs": Topic("normalised logprobs"),
    "sampling_mask": Topic("sampling masks"),
    "teacher_scoring": Topic("teacher scoring for distillation"),
    "trace_replay": Topic("forced outputs (trace replay)"),
    "workers": Topic("vllm-router"),
    "megatron": Topic("Megatron"),
    "api_key": Topic("API keys"),
}
"""The gravest first. A feature that can be absent for lack of another comes after that one, which then names both."""

OF_SAVED_ROLLOUTS = {
    "audit.logprobs": Topic("the engine's logprobs"),
    "audit.trainer": Topic("the trainer's logprobs"),
    "audit.draws": Topic("how tokens were drawn"),
    "audit.groups": Topic("repeats within a group"),
    "audit.routing": OF_FEATURES["routed_experts"],
    "routing": OF_FEATURES["routed_experts"],
    "finish.stop": Topic("endings by a stop token"),
    "finish.length": Topic("endings by max_tokens"),
    "sampling.allowed-token-ids": Topic("allowed_token_ids"),
}
"""By clause or family."""
