"""A server that gives the answers of a function. It shows how our side behaves, and claims nothing about vLLM."""

from contextlib import closing, contextmanager
from dataclasses import replace

from made_up import TARGET
from proxy import Raw, proxy

from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.options import RunOptions
from vllm_conformance.results.folder import RunFolder
from vllm_conformance.runner.briefing import Briefing
from vllm_conformance.runner.live_judge import LiveJudge

SENDER = Clause("test.sender", "", Phase.QUIET, None, 0, ())


@contextmanager
def judge_of_a_stub(answer, path, target=TARGET, key=None, **options):
    """What `answer` leaves unanswered gets an empty 200."""
    with proxy("", lambda call: answer(call) or Raw(200), every_path=True) as url:
        briefing = Briefing(RunOptions(**options), RunFolder.create(path / "run").path, key)
        with closing(LiveJudge(briefing, "main", replace(target, url=url))) as judge:
            yield judge
