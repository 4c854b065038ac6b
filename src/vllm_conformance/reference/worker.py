"""The reference process: loads the model once, scores every job, and ends, which frees its memory.

It is given a folder with `orders.json` and `jobs.jsonl`, and writes `scores.jsonl` and `summary.json` there.
"""

import json
import resource
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.jobs import Job, Orders, Scores
from vllm_conformance.reference.model import load_model
from vllm_conformance.reference.passes import score_jobs
from vllm_conformance.reference.rounding import is_estimated, with_rounding


def _work(folder: Path) -> dict[str, Any]:
    orders = Orders(**json.loads((folder / "orders.json").read_bytes()))
    model = load_model(orders)
    jobs = [Job(**json.loads(line)) for line in (folder / "jobs.jsonl").read_text().splitlines()]
    summary, scores = score_all(model, jobs, orders.precision)
    with (folder / "scores.jsonl").open("w") as file:
        file.writelines(json.dumps(asdict(each)) + "\n" for each in scores)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return summary | {"peak_bytes": peak}


def score_all(model: Any, jobs: list[Job], precision: str) -> tuple[dict[str, Any], list[Scores]]:
    """The model is of no further use afterwards."""
    summary = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "devices": sorted({str(parameter.device) for parameter in model.parameters()}),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "rounding": {"precision": precision, "estimated": is_estimated(model, precision)},
    }
    with torch.no_grad():
        return summary, with_rounding(model, jobs, score_jobs(model, jobs), precision)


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
