"""The words that `findings[].cause` may hold."""

CAUSES = {
    "logprobs-mode": "The logprobs are those of another logprobs mode or temperature than was stated, or the tokens "
    "were drawn at another temperature.",
    "shifted": "The logprobs are right but in the wrong place: moved by a position, or attached to another rollout.",
    "other-weights": "The logprobs come from other weights than those of the first `--model`.",
    "hidden-filter": "A `top_k`, `top_p` or `min_p` that nobody asked for was applied.",
    "ignored-filter": "A `top_k`, `top_p` or `min_p` that was asked for was not applied.",
    "hidden-penalty": "A repetition, presence or frequency penalty that nobody asked for is in the logprobs.",
    "late-positions": "The logprobs are right at first, and a gap begins at some position.",
    "offset": "Every logprob is off by the same amount.",
    "placeholder": "Tokens that count for the loss have 0 in place of their logprobs.",
    "finish-reason": "The finish reason does not match the tokens.",
    "repeated-sample": "The members of a group are one sample repeated, not independent draws.",
    "routing": "`routed_experts` does not say which experts served these tokens.",
    "trainer": "The trainer's logprobs are off, whatever the engine's are.",
}

Cause = str
"""A key of `CAUSES`. A later release may add words, so a stored one is not checked."""
