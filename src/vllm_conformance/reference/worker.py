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
from vllm_conformance.reference.jobs import Job, Orders
from vllm_conformance.reference.model import load_model
from vllm_conformance.reference.passes import score_jobs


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
