"""The reference's peak memory above its weights, on a run's tokens and on ten times as many.

usage: python benchmarks/reference_memory.py RUN MODEL
"""

import sys
from dataclasses import replace
from pathlib import Path

from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.reference.launch import run_worker
from vllm_conformance.reference.scored import questions
from vllm_conformance.servers.catalog import resolve_model

ALLOWANCE = 2e9


def main(run: str, model: str) -> None:
    stored = StoredRun.open(Path(run))
    judge = Judge(stored.target, stored.folder)
    jobs = [asked.job for asked in questions(judge.readable, judge.target)]
    assert judge.target.model
    for factor in (1, 10):
        # Each copy starts with another token, so that no two share a forward pass.
        copies = [
            replace(job, tokens=[copy, *job.tokens[1:]]) if copy else job for copy in range(factor) for job in jobs
        ]
        summary, _ = run_worker(
            resolve_model(model),
            copies,
            device="cpu",
            dtype="auto",
            vocab_size=judge.target.model.vocab_size,
            say=lambda line: None,
        )
        weights, extra = summary["weight_bytes"], summary["peak_bytes"] - summary["weight_bytes"]
        print(
            f"{sum(len(job.ids) for job in copies)} tokens: weights {weights / 1e9:.2f} GB in {summary['dtype']}, "
            f"peak {extra / 1e9:.2f} GB above them, {extra / ALLOWANCE:.2f} of the allowance",
            flush=True,
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
