"""What to do next about a finding of an audit."""

from vllm_conformance.results.report import Finding

_BY_CAUSE = {
    "logprobs-mode": "If the mode and temperature that fit are the ones you meant, state them with --logprobs-mode and "
    "--sampling. If not, check vLLM's --logprobs-mode and the temperature that the trainer sends.",
    "shifted": "Check the code that slices, pads, joins or reorders logprobs between vLLM and this file.",
    "other-weights": "Check that each weight update reached every engine, and cleared its prefix cache, before "
    "generation went on. Give each checkpoint that may have served as a further --model. If the engine is quantised, "
    "state that with --precision.",
    "hidden-filter": "Unless a request sets a filter, vLLM takes it from the model's generation_config.json: set it in "
    "each request, or start vLLM with --generation-config vllm. If you meant it, state it with --sampling.",
    "ignored-filter": "Check that the setting reaches vLLM, through every proxy and router, and that the stated "
    "settings are those of these rollouts.",
    "hidden-penalty": "Unless a request sets a penalty, vLLM takes it from the model's generation_config.json: set it "
    "in each request, or start vLLM with --generation-config vllm. If you meant it, state it with --sampling.",
    "placeholder": "Check the loss mask: it should leave out a tool's tokens, and all others that the engine did not "
    "generate.",
    "late-positions": "Look for what changes at that position: a weight update, a preemption, a new turn, a sliding "
    "window or RoPE scaling. If the weights changed, give the later checkpoint as a second --model.",
    "offset": "Check for code that adds to the logprobs, or normalises them anew, before they are saved.",
    "finish-reason": "Check the code that sets the finish reason or trims the last token, and that the stated "
    "max_tokens and stop ids are those of these rollouts.",
    "repeated-sample": "Check whether the members of a group are sent with the same seed, or one output is copied.",
    "routing": "Check how routed_experts is sliced and joined before you replay it in the trainer.",
    "trainer": "Check the trainer's forward pass: its weights, its temperature, its padding and position ids, and how "
    "it lines logprobs up with tokens.",
}
_OTHERWISE = (
    "Read the rollouts in report.html, and check that --model, --sampling and --precision are right. "
    "`vllm-conformance run` checks the engine itself."
)


def advice(finding: Finding) -> str:
    return _BY_CAUSE.get(finding.cause or "", _OTHERWISE)
