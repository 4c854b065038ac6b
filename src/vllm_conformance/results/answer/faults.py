"""One fault is told once, however many clauses and clients it breaks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_conformance.results.age import age
from vllm_conformance.results.answer.advice import advice
from vllm_conformance.results.answer.kinship import clearest_first, is_the_same_fault
from vllm_conformance.results.answer.standing import STANDINGS, Weight, weight_of_breach, weight_of_finding
from vllm_conformance.results.answer.standing import Standing as Standing
from vllm_conformance.results.audit.answer import headline as audit_headline
from vllm_conformance.results.harm import Harm, gravity
from vllm_conformance.results.report import LOST_SERVER, Breach, Finding, Report, client_id, is_client


@dataclass
class Fault:
    headline: str
    """What goes wrong, in a user's words, with neither capital nor full stop."""
    harm: Harm | None
    standing: Standing
    findings: list[Finding] = field(default_factory=list)
    """The clearest first. It is empty where only a client's own call shows the fault."""
    breaches: list[tuple[str, Breach]] = field(default_factory=list)
    """Each after the name of its client, which was named with --client. The gravest comes first."""
    clauses: list[str] = field(default_factory=list)
    excuse: str | None = None
    """Why it does not count, and since when it has been seen."""
    advice: str = ""
    """Whole sentences. For a known fault, its workaround and the first release that is free of it."""
    age: str | None = None
    """As in "first seen on 2026-12-29, 2 days ago", if a baseline had it."""

    @property
    def is_waived(self) -> bool:
        return self.standing == "excused" and (self.excuse or "").startswith("waived")

    @property
    def is_a_loss(self) -> bool:
        """The server was lost under valid requests. That leaves the run incomplete, and proves no fault."""
        return any(each.subject == LOST_SERVER for each in self.findings)


def faults(report: Report) -> list[Fault]:
    """Those that count come first. Among them the most harmful, and then those that break a named client."""
    found = _of_findings(report)
    for client in (each for each in report.clients if each.named):
        for breach in client.breaches:
            _add_breach(client.name, breach, found, report)
    for finding in (each for each in report.findings if is_client(each.clause)):
        _add_evidence(finding, found, report)
    for fault in found:
        _complete(fault, report)
    return sorted(
        found, key=lambda each: (STANDINGS.index(each.standing), each.is_a_loss, gravity(each.harm), not each.breaches)
    )


def _of_findings(report: Report) -> list[Fault]:
    found: list[Fault] = []
    findings = [each for each in report.findings if not is_client(each.clause)]
    for finding in findings if report.audit else sorted(findings, key=clearest_first):
        weight = weight_of_finding(finding, report)
        alike = (each for each in found if each.standing == weight.standing and not report.audit)
        if fault := next((each for each in alike if is_the_same_fault(finding, each.findings)), None):
            fault.findings.append(finding)
        else:
            found.append(fault := _of_a_finding(finding, weight))
        fault.clauses += [finding.clause, *finding.also_breaks]
    return found


def _of_a_finding(finding: Finding, weight: Weight) -> Fault:
    return Fault("", finding.harm, weight.standing, [finding], excuse=weight.excuse)


def _add_breach(client: str, breach: Breach, found: list[Fault], report: Report) -> None:
    weight = weight_of_breach(client, breach, report)
    if (fault := _behind(breach, weight.standing, found)) is None:
        found.append(fault := Fault(breach.why, breach.harm, weight.standing, excuse=weight.excuse))
    elif STANDINGS.index(weight.standing) < STANDINGS.index(fault.standing):
        fault.standing, fault.excuse = weight
    fault.breaches.append((client, breach))
    fault.clauses.append(client_id(client))


def _behind(breach: Breach, standing: Standing, found: Sequence[Fault]) -> Fault | None:
    """The fault, among those found so far, that this breach is one more sign of."""
    known = [each for each in found if _title(each)]
    new = [each for each in found if not (_title(each) or each.is_a_loss)]
    # A client that breaks only now is not explained by a fault that the baseline had, if anything else can be.
    alike = [each for each in new if each.standing == standing]
    candidates = [
        *(each for each in known if breach.clause in each.clauses and _title(each) == breach.because),
        *(each for each in alike if (breach.clause or breach.like) in each.clauses),
        *(each for each in new if breach.clause in each.clauses),
        *(each for each in known if breach.clause in each.clauses),
        *(each for each in new if any(other.why == breach.why for _, other in each.breaches)),
    ]
    return next(iter(candidates), None)


def _title(fault: Fault) -> str | None:
    known = fault.findings[0].known_fault if fault.findings else None
    return known.title if known else None


def _add_evidence(finding: Finding, found: list[Fault], report: Report) -> None:
    """A client's finding is the request that shows one of its breaches."""
    own_calls = [
        (fault, breach)
        for fault in found
        for client, breach in fault.breaches
        if client_id(client) == finding.clause and not breach.clause
    ]
    if not own_calls:
        found.append(fault := _of_a_finding(finding, weight_of_finding(finding, report)))
        fault.clauses.append(finding.clause)
        return
    fault, _ = max(
        own_calls, key=lambda pair: (finding.subject in pair[1].assumption, finding.observed == pair[1].observed)
    )
    fault.findings.append(finding)


def _complete(fault: Fault, report: Report) -> None:
    fault.clauses = list(dict.fromkeys(fault.clauses))
    fault.breaches.sort(key=lambda pair: gravity(pair[1].harm))
    if not fault.headline:
        fault.findings.sort(key=lambda each: (is_client(each.clause), each.harm == "cosmetic"))
        fault.headline = _headline(fault.findings[0], report)
    # Of findings with one subject, the clearest says best what it does.
    stated = {each.subject: each.harm for each in reversed(fault.findings) if not is_client(each.clause)}
    harms = [*stated.values(), *(breach.harm for _, breach in fault.breaches)]
    fault.harm = min(filter(None, harms), key=gravity, default=fault.harm)
    fault.age = age(report, fault.findings, fault.breaches)
    fault.excuse = fault.excuse and "; ".join(filter(None, [fault.excuse.removesuffix("."), fault.age]))
    fault.advice = advice(fault.findings, fault.breaches, report)


def _headline(finding: Finding, report: Report) -> str:
    if report.audit:
        return audit_headline(finding)
    if finding.known_fault:
        return finding.known_fault.title
    return (
        finding.effect
        or f"{finding.clause} fails ({finding.subject} should be {finding.expected}, but is {finding.observed})"
    )
