"""The sampling settings that a file states."""

import json
from functools import lru_cache
from typing import Any

from vllm_conformance.rollout_files.fields import UnreadableError
from vllm_conformance.wire import strict_json
from vllm_conformance.wire.sampling import sampling_problem

_SPELLINGS = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_READ = frozenset(
    (
        *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
        *("repetition_penalty", "max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
        *("allowed_token_ids", "bad_words", "structured_outputs", "repetition_detection", "thinking_token_budget"),
        *("n", "routed_experts_prompt_start", "trace_decode_token_ids"),
    )
)
"""Those that bear on the tokens, their logprobs or their routing. A saved request has many more."""


def stated_sampling(given: dict[str, Any] | None, name: str) -> dict[str, Any] | None:
    """Under generate's names. A null counts as omitted."""
    if not given:
        return None
    extra = given.get("extra_body")
    merged = {**(extra if isinstance(extra, dict) else {}), **given}
    renamed = {_SPELLINGS.get(key, key): value for key, value in merged.items() if value is not None}
    try:
        return dict(_checked(json.dumps({key: value for key, value in renamed.items() if key in _READ})))
    except (TypeError, ValueError, RecursionError) as error:
        raise UnreadableError(f"{name}: {error}") from error


@lru_cache(maxsize=16)
def _checked(text: str) -> dict[str, Any]:
    settings: dict[str, Any] = strict_json.loads(text)
    if problem := sampling_problem(settings):
        raise ValueError(problem)
    return settings | {"top_k": 0} if settings.get("top_k") == -1 else settings
