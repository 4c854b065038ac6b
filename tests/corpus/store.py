"""Reads and writes the batches that a real vLLM generated.

    recorded("mini-qwen3", "plain")    # lines of our own format, fresh on each call; batches.py has the names

Record them again with `python benchmarks/audit_causes.py collect tests/recorded/rollouts --compact`.
"""

import gzip
import json
from pathlib import Path

RECORDED = Path(__file__).parents[1] / "recorded" / "rollouts"


def path_of(folder, model, batch):
    return folder / model / f"{batch}.jsonl.gz"


def recorded(model, batch, trainer=False, folder=RECORDED):
    """The trainer's logprobs are left out unless they are asked for."""
    lines = [json.loads(line) for line in gzip.decompress(path_of(folder, model, batch).read_bytes()).splitlines()]
    return [{key: value for key, value in line.items() if trainer or key != "trainer_logprobs"} for line in lines]


def as_jsonl(lines):
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def keep(folder, model, batch, lines):
    (folder / model).mkdir(parents=True, exist_ok=True)
    path_of(folder, model, batch).write_bytes(gzip.compress(as_jsonl(lines), mtime=0))
