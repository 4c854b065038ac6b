"""Keeps what a real vLLM answered to one case, with a fault in its engine or without, and plays it back.

The servers that have model runner V2 on a CPU are too slow for the test command. A tape holds the probed target, the
case and each answer. On playback the clause runs as ever, and a request that is not on the tape is an error.
"""

import gzip
import json
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import msgspec
from faults import SEEDED
from hypothesis import find, settings
from proofs import DECLARED
from proxy import Raw, proxy
from real_servers import ON_RUNNER_V2

from vllm_conformance.contract.target import Target
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.watch import arguments_of
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.wire.cases import add_case, case_from_json, case_text
from vllm_conformance.wire.exchange import read_exchanges

TAPED = [fault for fault in SEEDED if fault.server in ON_RUNNER_V2]
HEALTHY = list({fault.clause: replace(fault, in_engine=None) for fault in TAPED}.values())


def name_of(fault):
    return fault.in_engine or f"healthy-{fault.clause}"


def _path(fault):
    return Path(__file__).with_name("recorded") / f"{name_of(fault)}.json.gz"


def save(fault, tape):
    _path(fault).write_bytes(gzip.compress(json.dumps(tape).encode(), mtime=0))


def load(fault):
    return json.loads(gzip.decompress(_path(fault).read_bytes()))


def _sender(fault):
    return DECLARED[fault.senders[0] if fault.senders else fault.clause]


def _key(call):
    """A salt is new each time."""
    return json.dumps([call.path, call.body and call.body | {"cache_salt": None}], sort_keys=True)


def record(fault, target, url, folder):
    """The judgement of the fixed case on the server at `url`, and its tape."""
    case = find(_sender(fault).clause.cases(target), bool, settings=settings(database=None))
    answers = defaultdict(list)

    def keep(call):
        raw = call.fetch()
        answers[_key(call)].append([raw.status, raw.body.decode()])
        return raw

    judgement = _judge(fault, target, case, url, keep, folder)
    return judgement, {"target": asdict(target), "case": json.loads(case_text(case)), "answers": answers}


def play(fault, tape, folder):
    answers, missing = {key: list(each) for key, each in tape["answers"].items()}, []

    def answer(call):
        if not answers.get(_key(call)):
            missing.append(_key(call))
            return Raw(404)
        status, body = answers[_key(call)].pop(0)
        return Raw(status, body.encode())

    judgement = _judge(fault, msgspec.convert(tape["target"], Target), case_from_json(tape["case"]), "", answer, folder)
    assert not missing, f"Record the tapes again, as docs/contributing.md says. They lack {missing[0]}"
    return judgement


def _judge(fault, target, case, upstream, answer, path):
    declared, sender, folder = DECLARED[fault.clause], _sender(fault), RunFolder.create(path)
    add_case(folder.recalled, sender.clause.id, case)
    briefing = Briefing(RunOptions(replay=path), path, recalled_only=[sender.clause.id])
    with proxy(upstream, answer, every_path=True) as url:
        target = replace(target, url=url)
        with closing(LiveJudge(briefing, "main", target)) as judge:
            given = {"server": judge.server(sender.clause), "target": target, "case": None}
            judgement = judge.judge(
                sender.clause, sender.body, {name: given[name] for name in arguments_of(sender.body)}
            )
    if declared is sender:
        return judgement
    replies = [target.dialect.read(each) for each in read_exchanges(folder.exchanges)]
    return Judge(target, folder).judge_replies({declared.clause: declared.body}, lambda: replies)[0]
