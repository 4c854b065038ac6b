"""Shows a clause a seeded fault, in this process.

A scenario sends its cases through a proxy that has the fault. A reply rule judges a recording of a real server's
healthy traffic, which the fault has edited. A request that the fault changes is put to that server again.
"""

import atexit
import copy
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count
from unittest.mock import patch

from proxy import Call, Raw, edited_stream, proxy

from vllm_conformance.contract.clause import Phase
from vllm_conformance.judging.judge import Judge
from vllm_conformance.judging.watch import arguments_of
from vllm_conformance.options import RunOptions
from vllm_conformance.probe import Setup, probe
from vllm_conformance.probe.vocabulary import texts_to_encode
from vllm_conformance.reference import reference
from vllm_conformance.reference.jobs import Orders
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.adapters import provide_adapters
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.checkpoints import provide_checkpoints
from vllm_conformance.runner.live_judge import LiveJudge
from vllm_conformance.runner.own_traffic import OwnTraffic
from vllm_conformance.runner.provision import Needs
from vllm_conformance.runner.scratch import Scratch
from vllm_conformance.runner.suites import our_suite
from vllm_conformance.servers.model_facts import load_model_facts, model_location
from vllm_conformance.wire.cases import add_case
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.exchange import Recorder, read_exchanges
from vllm_conformance.wire.text import as_bytes, as_text

DECLARED = {each.clause.id: each for each in our_suite().declarations}
_NEEDING_FACTS = {"model_facts", "reference", "routed_experts", "chat_template", "images", "adapters", "checkpoints"}


def needs_the_model(fault):
    """The other faults must be caught without `--model`, where no single token counts."""
    return fault.with_model or not _NEEDING_FACTS.isdisjoint(DECLARED[fault.clause].clause.needs)


class Prover:
    """For one real server, which it probes once with its model and once without."""

    def __init__(self, url, entry, worker_urls, scratch, under):
        """`under` puts the engine under the prover's noise and, given its name, a fault."""
        self._url, self._entry, self._worker_urls, self._under = url, entry, worker_urls, under
        self._folders = (RunFolder.create(scratch / str(nth)) for nth in count())
        self._healthy_target = cache(self._probe_healthy)
        self._updatable_target = cache(self._with_checkpoints)
        self._recording = cache(self._record)

    def judge(self, fault):
        declared, target = DECLARED[fault.clause], self._target_for(DECLARED[fault.clause], needs_the_model(fault))
        if declared.clause.cases is None:
            self._target_for(declared, True)
        with self._under(fault.in_engine):
            judge = self._judge_recording if declared.clause.cases is None else self._judge_scenario
            return judge(declared, fault, target)

    def _judge_scenario(self, declared, fault, target):
        key = (fault.environment or {}).get("VLLM_API_KEY")
        with proxy(self._url, fault.edit, fault.every_path) as url:
            if fault.probed:
                target = self._probe(url, needs_the_model(fault), key, url if "--render-url" in fault.flags else None)
            target, folder = replace(target, url=url), next(self._folders)
            if "--sampling" in fault.flags:
                settings = json.loads(fault.flags[fault.flags.index("--sampling") + 1].format())
                with closing(Connection(url, key)) as connection:
                    for case in OwnTraffic.read(RunOptions(sampling=settings)).cases(target, connection):
                        add_case(folder.recalled, fault.clause, case)
            return self._run(target, [declared], folder, key)[0]

    def target_for(self, fault):
        return self._target_for(DECLARED[fault.clause], needs_the_model(fault))

    def _target_for(self, declared, with_model):
        if "checkpoints" in declared.clause.needs:
            return self._updatable_target()
        return self._healthy_target(with_model, "deep" in declared.clause.needs)

    def _probe_healthy(self, with_model, deep):
        with self._under():
            return self._probe(self._url, with_model, deep=deep)

    def _probe(self, url, with_model, key=None, render_url=None, deep=False):
        entry = self._entry if with_model else None
        model = entry and load_model_facts(entry, texts_to_encode())
        setup = Setup(entry, bool(key), disruptive=True, render_url=render_url, worker_urls=self._worker_urls)
        setup = replace(setup, sizes_rollouts=deep)
        with closing(Connection(url, key)) as connection:
            target = probe(connection, model, setup, lambda: Recorder(next(self._folders).exchanges, "probe"))
            if entry and target.max_adapter_rank:
                target = self._with_adapters(target, connection)
        return target.lacking(reference.absent_features(model, "cpu"))

    def _with_adapters(self, target, connection):
        return self._provided(provide_adapters, RunOptions(adapters=["auto"]), target, connection)

    def _with_checkpoints(self):
        options = RunOptions(weights=["auto"], only=["weights.refused"])
        return self._provided(provide_checkpoints, options, self._healthy_target(True, False), None)

    def _provided(self, provide, options, target, connection):
        clauses = [each.clause for each in DECLARED.values()]
        atexit.register((scratch := Scratch(shared=False)).remove)
        needs = Needs(options, clauses, self._entry, lambda: target.model, None, scratch, print)
        return provide(needs).complete(target, connection)

    def _run(self, target, scenarios, folder, key=None):
        judgements = []
        with closing(LiveJudge(Briefing(RunOptions(), folder.path, key), "main", target)) as judge:
            for each in scenarios:
                given = {"server": judge.server(each.clause), "target": target, "case": None}
                arguments = {name: given[name] for name in arguments_of(each.body)}
                judgements.append(judge.judge(each.clause, each.body, arguments))
        return judgements

    def _record(self, sender, engine_fault):
        """`engine_fault` is in force already. It only keeps the recordings apart."""
        folder = next(self._folders)
        assert not self._run(self._target_for(DECLARED[sender], True), [DECLARED[sender]], folder)[0].cut_short
        return sorted(read_exchanges(folder.exchanges), key=lambda exchange: exchange.started)

    def _judge_recording(self, declared, fault, target):
        clause, memory, exchanges = declared.clause, {}, []
        traffic = [each.clause for each in DECLARED.values() if not each.clause.judges]
        senders = fault.senders or clause.fed_by or [each.id for each in traffic if each.only_for in (None, clause.id)]
        with ThreadPoolExecutor(16) as pool:
            # Senders stay apart as in a run, since some requests must not share a batch.
            for batch in (self._recording(sender, fault.in_engine) for sender in senders):
                exchanges += pool.map(lambda each: _RecordedCall(self._url, each, memory).under(fault.edit), batch)
        replies = list(map(target.dialect.read, exchanges))
        judge = Judge(target, next(self._folders))
        if clause.phase == Phase.REFERENCE:
            with patch.object(reference, "run_worker", _score_here):
                judge.reference = reference.reference_pass(replies, target, self._entry, "cpu", "float32", print)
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

    def answer(self):
        if not self.streams:
            return super().answer()
        raw = self.fetch()
        return Raw(200, edited_stream(self, io.BytesIO(raw.body))) if raw.status == 200 else raw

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
    from vllm_conformance.reference.swapping import score_under_policies

    orders = Orders(model_location(entry), "cpu", "float32", vocab_size, False, precision)
    return score_under_policies(
        lambda each: copy.deepcopy(_reference_model(each.location, vocab_size)), orders, list(jobs)
    )
