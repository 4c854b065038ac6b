"""Shows a clause a seeded fault, in this process.

A scenario sends its cases through a proxy that has the fault. A reply rule judges a recording of a real server's
healthy traffic, which the fault has edited. A request that the fault changes is put to that server again.
"""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, cached_property
from itertools import count, groupby
from unittest.mock import patch

from proxy import Call, Raw, proxy

from vllm_conformance.contract.clause import Phase
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.watch import arguments_of, for_the_reply_rules
from vllm_conformance.options import RunOptions
from vllm_conformance.probe import Setup, probe
from vllm_conformance.probe.vocabulary import texts_to_encode
from vllm_conformance.reference import reference
from vllm_conformance.reference.jobs import Orders
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.suites import our_suite
from vllm_conformance.servers.model_facts import load_model_facts, model_location
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.exchange import Recorder, read_exchanges
from vllm_conformance.wire.text import as_bytes, as_text

DECLARED = {each.clause.id: each for each in our_suite().declarations}
_NEEDING_FACTS = {"model_facts", "reference", "routed_experts", "chat_template", "images"}


def needs_the_model(fault):
    """The other faults must be caught without `--model`, where no single token counts."""
    return fault.with_model or not _NEEDING_FACTS.isdisjoint(DECLARED[fault.clause].clause.needs)


class Prover:
    """For one real server, which it probes once with its model and once without."""

    def __init__(self, url, entry, worker_urls, scratch):
        self._url, self._entry, self._worker_urls = url, entry, worker_urls
        self._folders = (RunFolder.create(scratch / str(nth)) for nth in count())
        self._healthy_target = cache(lambda with_model: self._probe(url, with_model))

    def judge(self, fault):
        declared = DECLARED[fault.clause]
        if declared.clause.cases is None:
            return self._judge_recording(declared, fault.edit, self._healthy_target(needs_the_model(fault)))
        key = (fault.environment or {}).get("VLLM_API_KEY")
        with proxy(self._url, fault.edit, fault.every_path) as url:
            if fault.probed:
                target = self._probe(url, needs_the_model(fault), key, url if "--render-url" in fault.flags else None)
            else:
                target = replace(self._healthy_target(needs_the_model(fault)), url=url)
            return self._run(target, [declared], next(self._folders), key)[0]

    def _probe(self, url, with_model, key=None, render_url=None):
        entry = self._entry if with_model else None
        model = entry and load_model_facts(entry, texts_to_encode())
        setup = Setup(entry, bool(key), disruptive=True, render_url=render_url, worker_urls=self._worker_urls)
        with closing(Connection(url, key)) as connection:
            target = probe(connection, model, setup, lambda: Recorder(next(self._folders).exchanges, "probe"))
        return target.lacking(reference.absent_features(model, "cpu"))

    def _run(self, target, scenarios, folder, key=None):
        judgements = []
        with closing(LiveJudge(Briefing(RunOptions(), folder.path, key), "main", target)) as judge:
            for each in scenarios:
                given = {"server": judge.server(each.clause), "target": target, "case": None}
                arguments = {name: given[name] for name in arguments_of(each.body)}
                judgements.append(judge.judge(each.clause, each.body, arguments))
        return judgements

    @cached_property
    def _recording(self):
        traffic, folder = [each for each in DECLARED.values() if not each.clause.judges], next(self._folders)
        assert not any(each.cut_short for each in self._run(self._healthy_target(True), traffic, folder))
        return sorted(read_exchanges(folder.exchanges), key=lambda exchange: exchange.started)

    def _judge_recording(self, declared, edit, target):
        clause, memory, exchanges = declared.clause, {}, []
        wanted = [each for each in self._recording if DECLARED[each.sender].clause.only_for in (None, clause.id)]
        with ThreadPoolExecutor(16) as pool:
            # Senders stay apart as in a run, since some requests must not share a batch.
            for _, batch in groupby(wanted, lambda exchange: exchange.sender):
                exchanges += pool.map(lambda exchange: _RecordedCall(self._url, exchange, memory).under(edit), batch)
        replies = list(map(target.dialect.read, exchanges))
        judge = Judge(target, next(self._folders))
        if clause.phase == Phase.REFERENCE:
            with patch.object(reference, "run_worker", _score_here):
                scorable = filter(for_the_reply_rules, replies)
                judge.reference = reference.reference_pass(scorable, target, self._entry, "cpu", "float32", print)
        return judge.judge_replies({clause: declared.body}, lambda: replies)[0]


class _RecordedCall(Call):
    def __init__(self, url, exchange, memory):
        body = copy.deepcopy(exchange.request)
        super().__init__(url.removeprefix("http://"), exchange.path, body, {}, memory, exchange.method, None)
        self.outlives_its_client = True
        self._exchange = exchange

    def fetch(self):
        unchanged = json.dumps(self.body) == json.dumps(self._exchange.request)
        return Raw(self._exchange.status, as_bytes(self._exchange.response)) if unchanged else super().fetch()

    def under(self, edit):
        with self.cleanup:
            answer = given if isinstance(given := edit(self), Raw) else self.answer()
        return replace(self._exchange, status=answer.status, response=as_text(answer.body))


@cache
def _reference_model(location, vocab_size):
    import torch

    from vllm_conformance.reference.model import load_model

    torch.set_num_threads(1)
    return load_model(Orders(location, "cpu", "float32", vocab_size, False))


def _score_here(entry, jobs, *, vocab_size, precision, **_):
    """What the reference process does, without its start."""
    from vllm_conformance.reference.worker import score_all

    return score_all(copy.deepcopy(_reference_model(model_location(entry), vocab_size)), list(jobs), precision)
