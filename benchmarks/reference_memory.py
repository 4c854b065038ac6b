"""The reference's peak memory above its weights: on a run's tokens and on ten times as many, and then on one sequence
of a tenth of LENGTH tokens (32,768) and on one of all of them.

usage: python benchmarks/reference_memory.py RUN MODEL [LENGTH]
"""

import random
import sys
from dataclasses import replace
from pathlib import Path

from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.reference.jobs import Job
from vllm_conformance.reference.launch import run_worker
from vllm_conformance.reference.scored import questions
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.wire.request import NEUTRAL

ALLOWANCE = 2e9


def long_job(length: int, vocabulary: int) -> Job:
    """Under a filter, a score with no alternatives cannot disagree, so this needs no server to have given it."""
    tokens = random.Random(0).choices(range(vocabulary), k=length)
    sampler = NEUTRAL | {"top_k": 20, "frequency_penalty": 0.01}
    return Job(tokens[:-1], 0, [[token] for token in tokens[1:]], [[0.0]] * (length - 1), sampler=sampler)


def measure(name: str, jobs: list[Job], model: str, vocabulary: int) -> None:
    summary, _ = run_worker(
        resolve_model(model), jobs, device="cpu", dtype="auto", vocab_size=vocabulary, say=lambda line: None
    )
    weights, cache = summary["weight_bytes"], summary["cache_bytes"]
    extra = summary["peak_bytes"] - weights - cache
    print(
        f"{sum(len(job.ids) for job in jobs)} tokens {name}: weights {weights / 1e9:.2f} GB in {summary['dtype']}, "
        f"cache {cache / 1e9:.2f} GB, peak {extra / 1e9:.2f} GB above both, {extra / ALLOWANCE:.2f} of the allowance",
        flush=True,
    )


def main(run: str, model: str, length: str = "32768") -> None:
    stored = StoredRun.open(Path(run))
    judge = Judge(stored.target, stored.folder)
    jobs = [asked.job for asked in questions(judge.readable, judge.target)]
    assert judge.target.model
    vocabulary = judge.target.model.vocab_size
    for factor in (1, 10):
        # Each copy starts with another token, so that no two share a forward pass.
        copies = [
            replace(job, tokens=[copy, *job.tokens[1:]]) if copy else job for copy in range(factor) for job in jobs
        ]
        measure(f"in {len(copies)} sequences", copies, model, vocabulary)
    for tokens in (int(length) // 10, int(length)):
        measure("in one sequence", [long_job(tokens, vocabulary)], model, vocabulary)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
