"""The reference process: loads each checkpoint once, scores every job, and ends, which frees its memory.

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

from vllm_conformance.reference.jobs import Orders, why_it_failed


def _work(folder: Path) -> dict[str, Any]:
    # Importing torch and transformers makes many objects and little garbage, and looking for it is slow.
    gc.disable()
    from vllm_conformance.reference.model import load_model
    from vllm_conformance.reference.swapping import score_under_policies

    orders = Orders(**json.loads((folder / "orders.json").read_bytes()))
    jobs = pickle.loads((folder / "jobs.pickle").read_bytes())

    def load(these: Orders) -> Any:
        gc.unfreeze()
        if gc.isenabled():  # The checkpoint before must make room.
            gc.collect()
        model = load_model(these)
        gc.freeze()
        gc.enable()
        return model

    summary, scores = score_under_policies(load, orders, jobs)
    with (folder / "scores.pickle").open("wb") as file:
        pickle.dump(scores, file)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return summary | {"peak_bytes": peak}


def main(folder: Path) -> None:
    try:
        summary = _work(folder)
    except Exception as error:  # torch and transformers raise nearly every type
        summary = {"error": why_it_failed(error)}
    finally:
        gc.enable()
    (folder / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # Taking torch apart would take most of a second.
