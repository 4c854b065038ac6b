"""The time to judge replies of 8,192 tokens with one logprob each, against `json.loads`. It uses A STUB, not vLLM.

usage: python benchmarks/judging.py [LOGPROBS...]        the values of `logprobs` to ask for; by default 0 and 1

Judging is all that a run does to a reply: reading it from the socket, recording, strict JSON, the schema, every reply
rule, coverage, shapes, and every pooled rule, which reads the recording again. Both sides are this process's CPU time,
at the best of three. A stream arrives in one piece here, and `json.loads` gets each of its events, already split off.
"""

import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import stub
from made_up import TARGET
from stub_server import SENDER

from vllm_conformance import NEUTRAL, Request
from vllm_conformance.contract.clause import Phase
from vllm_conformance.judging.watch import VIEWS, arguments_of
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.suites import clause_bodies
from vllm_conformance.wire.events import split_events
from vllm_conformance.wire.exchange import read_exchanges

TOKENS, REPLIES, TRIES, TARGET_RATIO = 8192, 4, 3, 10
RULES = {clause: body for clause, body in clause_bodies().items() if clause.phase == Phase.RECORDING}
SETTINGS = [{}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}]
"""A trainer's, and those that Qwen3 recommends, in turn."""
DENSE = replace(TARGET, context_length=stub.CONTEXT_LENGTH, model=replace(TARGET.model, vocab_size=150_000)).lacking(
    {"routed_experts": "the stub is no MoE", "sampling_mask": "the stub returns no masks"}
)


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def judge_all(judge: LiveJudge, requests: list[Request]) -> None:
    judge.start_watching(RULES)
    judge.server(SENDER).feed(requests)
    judge.gathered = judge.watch.take()
    for clause, body in RULES.items():
        given = {name: view(judge.pooled_replies(clause)) for name, view in VIEWS.items()}
        judgement = judge.judge(clause, body, {name: given.get(name, judge.target) for name in arguments_of(body)})
        if judgement.findings or judgement.cut_short:
            sys.exit(f"The stub's replies fail {clause.id}: {judgement.result.reason}")
    if judge.gathered.ledgers["logprobs.range"].checks.total() != 2 * TOKENS * len(requests):
        sys.exit("The rules did not see every token.")


def measure(url: str, request: Request) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.create(Path(scratch, "run"))
        with closing(LiveJudge(Briefing(RunOptions(), folder.path), "main", replace(DENSE, url=url))) as judge:
            requests = [request.with_params(**SETTINGS[nth % len(SETTINGS)]) for nth in range(REPLIES)]
            judging = cpu_seconds(partial(judge_all, judge, requests))
        texts = [exchange.response for exchange in read_exchanges(folder.exchanges)]
    if request.streams:
        texts = [data for text in texts for data in split_events(text).data[:-1]]
    return judging, cpu_seconds(lambda: all(map(json.loads, texts)))


def main(counts: list[int]) -> None:
    gc.freeze()  # As a run does. It also spares `json.loads` the collections that would walk all the imports.
    whole = [Request("generate", stub.CHAT_PROMPT), Request("completions", stub.CHAT_PROMPT), TARGET.chat("Go")]
    print(f"Microseconds a token. Target: {TARGET_RATIO} times.")
    print(f"{'Route':22}{'logprobs':>9}{'Judging':>9}{'json.loads':>12}{'Times':>7}")
    with stub.running() as url:
        for request in (*whole, *(each.streamed(usage=True) for each in whole)):
            for count in counts:
                asked = request.with_params(**NEUTRAL, max_tokens=TOKENS, logprobs=count, ignore_eos=True)
                tries = [measure(url, asked) for _ in range(TRIES)]
                judging, loading = (min(each) * 1e6 / (TOKENS * REPLIES) for each in zip(*tries, strict=True))
                name = request.route + ", streamed" * request.streams
                print(f"{name:22}{count:9}{judging:9.1f}{loading:12.2f}{judging / loading:7.1f}", flush=True)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [0, 1])
