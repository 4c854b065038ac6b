"""A rollout as the page shows it: a window of its tokens, each with its text and its gap."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_conformance.auditing.token_gaps import TokenGaps, mean_size
from vllm_conformance.checks.track import Floats
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.results.report import Finding
from vllm_conformance.rollout_files.rollout import Rollout
from vllm_conformance.servers.hub import ask_resident_worker

WINDOW = 240
_OF_THE_PROMPT = 24
_A_STRETCH = 16


def excerpt(rollout: Rollout, gaps: TokenGaps | None, finding: Finding | None) -> dict[str, Any]:
    """`gaps` is `None` for a rollout that was not scored."""
    ids, prompt = [*rollout.prompt_ids, *rollout.token_ids], len(rollout.prompt_ids)
    engine, trainer, logprobs = np.full((3, len(ids)), np.nan)
    if gaps:
        engine[gaps.positions], trainer[gaps.positions] = gaps.engine, gaps.trainer
    trained = rollout.trained[rollout.trained < len(rollout.token_ids)]
    saved = trained[trained < len(rollout.logprobs)]
    logprobs[prompt + saved] = rollout.logprobs[saved]
    kinds = np.where(np.arange(len(ids)) < prompt, "prompt", "masked").astype(object)
    kinds[prompt + trained] = "trained"

    cause, change = finding and finding.cause, gaps.change if gaps else None
    middle = len(ids) if cause == "finish-reason" else change or _worst(trainer if cause == "trainer" else engine)
    first = max(min(middle - WINDOW // 2, len(ids) - WINDOW), prompt - _OF_THE_PROMPT, 0)
    window = slice(first, first + WINDOW)
    return {
        "file": rollout.file,
        "line": rollout.line,
        "clause": finding and finding.clause,
        "cause": cause,
        "finish_reason": rollout.finish_reason,
        "length": len(ids),
        "first": first,
        "change": change,
        "mean_gaps": dict(zip(("engine", "trainer"), numbers([mean_size(engine), mean_size(trainer)]), strict=True)),
        "token_ids": ids[window],
        "kinds": kinds[window].tolist(),
        "logprobs": numbers(logprobs[window]),
        "gaps": {"engine": numbers(engine[window]), "trainer": numbers(trainer[window])},
    }


def _worst(gaps: Floats) -> int:
    return int(np.convolve(np.abs(np.nan_to_num(gaps)), np.ones(_A_STRETCH))[: len(gaps)].argmax())


def numbers(values: Sequence[float] | Floats) -> list[float | None]:
    """JSON has no NaN and no infinity."""
    return [round(float(each), 5) if np.isfinite(each) else None for each in values]


def with_text(excerpts: Sequence[dict[str, Any]], target: Target) -> list[dict[str, Any]]:
    assert target.model and target.model_location
    sequences = [each["token_ids"] for each in excerpts]
    asked = {"revision": target.model_revision, "trust_remote_code": target.model.remote_code, "sequences": sequences}
    try:
        pieces = ask_resident_worker("pieces", target.model_location, **asked)["pieces"]
    except ConformanceError:  # Hours of scoring must not be lost for want of a picture.
        pieces = [[f"<id {token}>" for token in ids] for ids in sequences]
    return [each | {"text": text} for each, text in zip(excerpts, pieces, strict=True)]
