"""The reference's time over that of a bare transformers forward pass on the same sequences, in processor time.

usage: python benchmarks/reference_speed.py RUN MODEL [LENGTH]

The sequences are the run's own, short ones of mixed length, and two of LENGTH tokens (8,192). The made-up ones share
no prefix, and each of their tokens has a logprob and a rank. The bare pass is `model(input_ids)` and nothing else,
on each distinct sequence: one at a time or in padded batches, whichever is faster. Both sides have the model loaded.

A pass ends with the scores that it is run for. `all` is from the parsed replies to the clauses' rulings, over the two
bare passes together: it adds the jobs, the pickling, any wobble, the limits and the figures.
"""

import pickle
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from vllm_conformance.contract.expect import recording_into
from vllm_conformance.contract.target import Target
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.judging.watch import new_ledger
from vllm_conformance.reference import reference
from vllm_conformance.reference.chunks import Decoder
from vllm_conformance.reference.forward import batches
from vllm_conformance.reference.jobs import Job, Orders
from vllm_conformance.reference.model import load_model
from vllm_conformance.reference.passes import plain_scores
from vllm_conformance.reference.rounding import in_precision
from vllm_conformance.reference.swapping import score_under_policies
from vllm_conformance.servers.catalog import ModelEntry, resolve_model
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.wire.completion import Completion, Position, Reply, Score, table_of
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.request import NEUTRAL, Request

TARGET_RATIO = 1.3
ROUNDS = 2
SHORT_TOKENS = 16_000


def made_up(model: Any, lengths: Sequence[int], vocabulary: int) -> list[Reply]:
    """Replies of a server that is this model. A quarter of each is its prompt, and every other has a temperature."""
    replies, random = [], np.random.default_rng(0)
    for nth, length in enumerate(lengths):
        tokens, start = random.integers(vocabulary, size=length).tolist(), length // 4 + 1
        logprobs = model(torch.tensor([tokens[:-1]]), logits_to_keep=length - start).logits[0].float().log_softmax(1)
        own = map(Score, tokens[start:], logprobs[range(length - start), tokens[start:]].tolist())
        request = Request("generate", tokens[:start], NEUTRAL | {"logprobs": 0, "temperature": 1 - 0.3 * (nth % 2)})
        exchange = Exchange(str(nth), "made.up", "check", request.path, {}, 200, "", 0.0, 0.0)
        completion = Completion.with_columns(
            table_of([Position(score, (score,)) for score in own]),
            exchange=exchange,
            request=request,
            index=0,
            prompt_ids=tokens[:start],
            token_ids=tokens[start:],
            finish_reason="length",
            stop_reason=None,
            text=None,
        )
        replies.append(Reply(exchange, request, completions=[completion]))
    return replies


def bare(model: Any, sequences: list[tuple[int, ...]], batched: bool) -> None:
    for batch in batches(list(map(len, sequences))) if batched else ([index] for index in range(len(sequences))):
        width = max(len(sequences[index]) for index in batch)
        padded = [sequences[index] + (0,) * (width - len(sequences[index])) for index in batch]
        model(torch.tensor(padded), use_cache=False)


def everything(model: Any, replies: list[Reply], target: Target, entry: ModelEntry) -> list[Job]:
    """Returns the jobs that it made."""
    made: list[Job] = []

    def here(entry: ModelEntry, jobs: list[Job], precision: str, **_: Any) -> Any:
        made.extend(jobs)
        orders, received = Orders("", "cpu", "float32", 0, False, precision), pickle.loads(pickle.dumps(jobs))
        return pickle.loads(pickle.dumps(score_under_policies(lambda _: model, orders, received)))

    with patch.object(reference, "run_worker", here), recording_into(new_ledger(target)):
        found = reference.reference_pass(replies, target, entry, "cpu", "float32", lambda line: None)
        for kind in (found.of_outputs, found.of_prompts, found.of_alternatives):
            kind.expect("logprobs")
    return made


def measure(exact: Any, lowered: Any, replies: list[Reply], target: Target, entry: ModelEntry) -> str:
    jobs = everything(exact, replies, target, entry)
    sequences = list({tuple(job.tokens) for job in jobs})
    longest = max(map(len, sequences))

    def estimating() -> None:
        with in_precision(lowered, "bfloat16"):
            plain_scores(Decoder(lowered, longest), jobs, values_only=True)

    work: dict[str, Callable[[], object]] = {
        "float32": lambda: plain_scores(Decoder(exact, longest), jobs),
        "bfloat16": lambda: plain_scores(Decoder(lowered, longest), jobs, values_only=True),
        "bfloat16 first": lambda: plain_scores(Decoder(lowered, longest), jobs),
        "bfloat16 estimating": estimating,
        "all": lambda: everything(exact, replies, target, entry),
    }
    for model in (exact, lowered):
        for batched in {False, len(list(batches(list(map(len, sequences))))) < len(sequences)}:
            work[f"bare {model.dtype} {batched}"] = partial(bare, model, sequences, batched)
    seconds = dict.fromkeys(work, np.inf)
    for _ in range(ROUNDS):
        for name, call in work.items():
            started = time.process_time()
            call()
            seconds[name] = min(seconds[name], time.process_time() - started)
    single, half = (min(seconds[name] for name in work if str(each.dtype) in name) for each in (exact, lowered))
    floors = {"float32": single, "bfloat16": half, "all": single + half, "bfloat16 first": half}
    ratios = [f"{name} {seconds[name] / floor:.2f}" for name, floor in (floors | {"bfloat16 estimating": half}).items()]
    return (
        f"{len(sequences)} sequences, {sum(map(len, sequences))} tokens; bare {single:.2f} s and {half:.2f} s\n"
        f"  {', '.join(ratios[:3])}; with --reference-dtype bfloat16: {', '.join(ratios[3:])}"
    )


def main(run: str, model: str, length: str = "8192") -> None:
    stored, entry = StoredRun.open(Path(run)), resolve_model(model)
    target = stored.target
    assert target.model
    vocabulary = target.model.vocab_size
    exact, lowered = (
        load_model(Orders(model_location(entry), "cpu", dtype, vocabulary, False)) for dtype in ("float32", "bfloat16")
    )
    mixed = np.exp(np.random.default_rng(0).uniform(np.log(8), np.log(500), SHORT_TOKENS)).astype(int)
    kinds: dict[str, Callable[[], list[Reply]]] = {
        "the run": lambda: Judge(target, stored.folder).replies,
        "short": lambda: made_up(lowered, mixed[mixed.cumsum() < SHORT_TOKENS].tolist(), vocabulary),
        "long": lambda: made_up(lowered, [int(length)] * 2, vocabulary),
    }
    print(f"Each ratio should be at most {TARGET_RATIO}.")
    with torch.no_grad():
        for name, replies in kinds.items():
            print(f"{name}: {measure(exact, lowered, replies(), target, entry)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
