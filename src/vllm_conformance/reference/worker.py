"""The reference process: loads each checkpoint once, scores every job, and ends, which frees its memory.

It is given a private folder with `orders.json` and `jobs.pickle`, and writes `scores.pickle` and `summary.json` there.
Further batches of jobs come in numbered folders inside that one.
"""

import gc
import json
import logging
import os
import pickle
import resource
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

from vllm_conformance.files import replace_file
from vllm_conformance.reference.jobs import POLL_SECONDS, PROGRESS, Orders, folder_of_batch, why_it_failed

_loaded: dict[Orders, Any] = {}


def _load(orders: Orders) -> Any:
    from vllm_conformance.reference.model import load_model

    if orders not in _loaded:
        _loaded.clear()
        gc.unfreeze()
        if gc.isenabled():  # The checkpoint before must make room.
            gc.collect()
        _loaded[orders] = load_model(orders)
        gc.freeze()
        gc.enable()
    return _loaded[orders]


def _work(folder: Path, orders: Orders) -> dict[str, Any]:
    from vllm_conformance.reference.swapping import score_under_policies

    while orders.more_follows and not (folder / "jobs.pickle").is_file():
        time.sleep(POLL_SECONDS)
    _load(orders)
    started = time.monotonic()
    summary, scores = score_under_policies(_load, orders, pickle.loads((folder / "jobs.pickle").read_bytes()))
    with (folder / "scores.pickle").open("wb") as file:
        pickle.dump(scores, file)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return summary | {"peak_bytes": peak, "busy_seconds": round(time.monotonic() - started, 3)}


def main(folder: Path) -> None:
    orders = Orders(**json.loads((folder / "orders.json").read_bytes()))
    # Importing torch and transformers makes many objects and little garbage, and looking for it is slow.
    gc.disable()
    for batch in (folder_of_batch(folder, nth) for nth in count()):
        try:
            summary = _work(batch, orders)
        except Exception as error:  # torch and transformers raise nearly every type
            summary = {"error": why_it_failed(error)}
        finally:
            gc.enable()
        replace_file(batch / "summary.json", json.dumps(summary).encode())
        if "error" in summary or not orders.more_follows:
            break
    _loaded.clear()


if __name__ == "__main__":
    PROGRESS.setLevel(logging.INFO)
    PROGRESS.addHandler(printing := logging.StreamHandler())
    printing.setFormatter(logging.Formatter("%(name)s %(message)s"))
    main(Path(sys.argv[1]))
    os._exit(0)  # Taking torch apart would take most of a second.
