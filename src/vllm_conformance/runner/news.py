"""Announces a fault when it is found, so that nobody waits hours for a run that has already failed."""

from collections.abc import Callable

from vllm_conformance.judging.judge import Judgement
from vllm_conformance.judging.waivers import waiver_for
from vllm_conformance.results.answer.kinship import is_the_same_fault
from vllm_conformance.results.merge import merge_findings
from vllm_conformance.results.report import Finding, Report, Waiver
from vllm_conformance.runner.live_judge import LiveJudge


class News:
    """It keeps quiet about what will not count: known faults, waived ones, and those that the baseline had."""

    def __init__(
        self, announce: Callable[[str], None], strict: bool, waivers: list[Waiver], baseline: Report | None
    ) -> None:
        self._announce = announce
        self._rules = Report({}, strict, waivers=waivers)
        earlier = baseline.clauses if baseline and not strict else []
        self._old = {(clause.id, key) for clause in earlier for key in clause.faults}
        self._told: list[Finding] = []
        self._symptoms: dict[str, int] = {}

    def add(self, judgement: Judgement) -> None:
        self._rules.findings = judgement.findings
        for finding in judgement.findings:
            is_old = (finding.clause, finding.key) in self._old
            is_waived = waiver_for(judgement.result, finding.key, self._rules)
            if self._rules.fails(finding.outcome) and not (is_old or is_waived or self._is_told(finding)):
                self._told.append(finding)
                difference = f"{finding.subject}: expected {finding.expected}, observed {finding.observed}"
                self._announce(f"{finding.clause}: {finding.known_fault.title if finding.known_fault else difference}")

    def look_at_the_reply_rules(self, judge: LiveJudge) -> None:
        """They watch every reply as it comes, but get their outcome only at the end."""
        for clause, (body, _) in judge.watch.rules.items():
            if (ledger := judge.gathered.ledgers.get(clause.id)) and len(ledger.symptoms) > self._symptoms.get(
                clause.id, 0
            ):
                self._symptoms[clause.id] = len(ledger.symptoms)
                self.add(judge.judge(clause, body, {}))

    def _is_told(self, finding: Finding) -> bool:
        return any(
            each.key == finding.key or len(merge_findings([each, finding])) == 1 or is_the_same_fault(finding, [each])
            for each in self._told
        )
