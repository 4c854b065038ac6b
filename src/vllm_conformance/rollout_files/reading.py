"""Tells a file's format by its content, and streams its rollouts."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vllm_conformance.rollout_files.rollout import Damage, Rollout


def read_file(path: Path) -> Iterator[Rollout | Damage]:
    """Raises `ConformanceError` if the whole file is of no use."""
    with path.open("rb") as file:
        yield from read_records(map(json.loads, file), str(path))


def read_records(records: Iterable[Mapping[str, Any]], name: str = "memory") -> Iterator[Rollout | Damage]:
    """Each has the keys of a line of our own format."""
    for line, each in enumerate(records, 1):
        mask, trainers = each.get("loss_mask"), each.get("trainer_logprobs")
        yield Rollout(
            name,
            line,
            each["prompt_token_ids"],
            each["token_ids"],
            np.array(each["logprobs"], float),
            each.get("id"),
            None if mask is None else np.array(mask, bool),
            each.get("finish_reason"),
            each.get("sampling_params"),
            None if trainers is None else np.array(trainers, float),
            each.get("routed_experts"),
        )
