"""The reference process: loads the model once, scores every job, and ends, which frees its memory.

It is given a folder with `orders.json` and `jobs.jsonl`, and writes `scores.jsonl` and `summary.json` there.
"""

import json
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.forward import batches, decode, score
from vllm_conformance.reference.jobs import Job, Orders, Scores
from vllm_conformance.reference.model import load_model
from vllm_conformance.reference.replay import replaying
from vllm_conformance.wire.routing import decode_routing


def score_jobs(model: Any, jobs: list[Job]) -> list[Scores]:
    scores = dict(_with_own_routing(model, jobs))
    routed = [index for index, job in enumerate(jobs) if job.routing]
    for batch in batches([len(jobs[index].tokens) for index in routed]):
        indexes = [routed[each] for each in batch]
        with replaying(model, [decode_routing(jobs[index].routing) for index in indexes]) as replay:
            decoded = decode(model, [jobs[index].tokens for index in indexes])
        for place, index in enumerate(indexes):
            replayed = score(model, decoded, place, jobs[index]).values
            scores[index] = replace(scores[index], replayed=replayed, router=replay.check(place))
    return [scores[index] for index in range(len(jobs))]


def _with_own_routing(model: Any, jobs: list[Job]) -> Iterator[tuple[int, Scores]]:
    """A sequence that begins another shares that one's forward pass."""
    sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
    carrier: list[int] = []
    for index in sorted(range(len(jobs)), key=lambda each: jobs[each].tokens, reverse=True):
        tokens = jobs[index].tokens
        if not jobs[index].ids:
            yield index, Scores([], [], [], [])
            continue
        carrier = carrier if carrier[: len(tokens)] == tokens else tokens
        sharing[tuple(carrier)].append(index)
    sequences = list(sharing)
    for batch in batches([len(sequence) for sequence in sequences]):
        decoded = decode(model, [list(sequences[each]) for each in batch])
        for place, each in enumerate(batch):
            yield from ((index, score(model, decoded, place, jobs[index])) for index in sharing[sequences[each]])


def _work(folder: Path) -> dict[str, Any]:
    model = load_model(Orders(**json.loads((folder / "orders.json").read_bytes())))
    jobs = [Job(**json.loads(line)) for line in (folder / "jobs.jsonl").read_text().splitlines()]
    with torch.inference_mode(), (folder / "scores.jsonl").open("w") as file:
        file.writelines(json.dumps(asdict(scores)) + "\n" for scores in score_jobs(model, jobs))
    return {
        "dtype": str(model.dtype).removeprefix("torch."),
        "devices": sorted({str(parameter.device) for parameter in model.parameters()}),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def main(folder: Path) -> None:
    try:
        summary = _work(folder)
    except ConformanceError as error:
        summary = {"error": str(error)}
    except Exception as error:  # torch and transformers raise nearly every type
        summary = {"error": f"The reference failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    (folder / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
