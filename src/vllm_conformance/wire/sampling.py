"""Checks sampling settings that a user wrote down against what vLLM accepts."""

from typing import Any

from vllm_conformance.wire.schemas import SchemaProblem, check


def sampling_problem(settings: dict[str, Any]) -> str | None:
    """What is wrong with a type or a range. `settings` has generate's names, and is strict JSON."""
    if settings.get("temperature") == 0 and settings.get("n", 1) != 1:
        return "at temperature 0, n must be 1"
    problem = check("generate-request", {"token_ids": [0], "sampling_params": settings})
    if isinstance(problem, SchemaProblem):
        return f"{problem.path.removeprefix('sampling_params.')} must be {problem.expected}, not {problem.observed}"
    if settings.get("min_tokens", 0) > settings.get("max_tokens", float("inf")):
        return "min_tokens must be at most max_tokens"
    return None
