"""The reference process: loads the model once, scores every job, and ends, which frees its memory.

It is given a private folder with `orders.json` and `jobs.pickle`, and writes `scores.pickle` and `summary.json` there.
"""

import gc
import json
import os
import pickle
import resource
import sys
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.jobs import Job, Orders, Scores


def _work(folder: Path) -> dict[str, Any]:
    # Importing torch and transformers makes many objects and little garbage, and looking for it is slow.
    gc.disable()
    from vllm_conformance.reference.model import load_model

    orders = Orders(**json.loads((folder / "orders.json").read_bytes()))
    model = load_model(orders)
    jobs = pickle.loads((folder / "jobs.pickle").read_bytes())
    gc.freeze()
    gc.enable()
    summary, scores = score_all(model, jobs, orders.precision)
    with (folder / "scores.pickle").open("wb") as file:
        pickle.dump(scores, file)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return summary | {"peak_bytes": peak}


def score_all(model: Any, jobs: list[Job], precision: str) -> tuple[dict[str, Any], list[Scores]]:
    """The model's weights are rounded to that precision on the way."""
    from vllm_conformance.reference.model import cache_bytes_per_token, longest_that_fits
    from vllm_conformance.reference.passes import score_jobs
    from vllm_conformance.reference.rounding import is_estimated

    longest = min(max((len(job.tokens) for job in jobs), default=0), longest_that_fits(model))
    summary = {
        "dtype": str(model.dtype).removeprefix("torch."),
        "devices": sorted({str(parameter.device) for parameter in model.parameters()}),
        "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        "cache_bytes": longest * cache_bytes_per_token(model),
        "rounding": {"precision": precision, "estimated": is_estimated(model, precision)},
        "fits": longest,
    }
    return summary, score_jobs(model, [job.up_to(longest) for job in jobs], precision)


def main(folder: Path) -> None:
    try:
        summary = _work(folder)
    except ConformanceError as error:
        summary = {"error": str(error)}
    except Exception as error:  # torch and transformers raise nearly every type
        summary = {"error": f"The reference failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    finally:
        gc.enable()
    (folder / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # Taking torch apart would take most of a second.
