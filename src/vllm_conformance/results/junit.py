"""A report as JUnit XML. It is red exactly when the verdict is not a pass."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from vllm_conformance.results.audit import facts
from vllm_conformance.results.audit.answer import answer, headline
from vllm_conformance.results.caveats import caveats
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.report import ClauseResult, Finding, Report
from vllm_conformance.results.text import difference, explanation, nothing_checked, printable


def junit_xml(report: Report) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="vllm-conformance", time=f"{report.seconds:.3f}")
    if report.audit:
        head = ElementTree.SubElement(suite, "properties")
        ElementTree.SubElement(head, "property", name="answer", value=printable(answer(report)))
    for clause in report.clauses:
        family = clause.id.partition(".")[0]
        case = ElementTree.SubElement(suite, "testcase", classname=family, name=clause.id, time=f"{clause.seconds:.3f}")
        if clause.outcome != "pass":
            _describe(case, clause, report)
    for section in report.changes.sections if report.changes else ():
        for change in section.changes if section.fails else ():
            case = ElementTree.SubElement(suite, "testcase", classname="changes", name=printable(change.what))
            ElementTree.SubElement(case, "failure", message=printable(f"{section.title}: {change.how}"))
    problems = [*report.problems, *(report.changes.problems if report.changes else ())]
    if problems := problems or nothing_checked(report):
        case = ElementTree.SubElement(suite, "testcase", classname="run", name="run")
        ElementTree.SubElement(case, "error", message=printable(" ".join(problems)))
    if left_out := caveats(report):
        ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, left_out))
    return _document(root)


def matrix_junit_xml(cells: Sequence[Cell], folder: Path) -> bytes:
    """One suite for each cell: its own, and a case for its verdict."""
    root = ElementTree.Element("testsuites")
    for cell in cells:
        suite = ElementTree.SubElement(root, "testsuite", name=printable(cell.label))
        if cell.outcome != "not-run":
            with suppress(OSError, ElementTree.ParseError):
                suite.extend(ElementTree.parse(folder / cell.folder / "junit.xml").findall(".//testcase"))
        verdict = ElementTree.SubElement(suite, "testcase", classname="run", name="verdict")
        if cell.outcome != "pass":
            tag = "failure" if cell.outcome == "fail" else "error"
            ElementTree.SubElement(verdict, tag, message=printable(f"{cell.outcome}: {cell.reason}"))
        for case in suite:  # Many viewers ignore suites, and would merge the cells' cases.
            case.set("classname", f"{printable(cell.folder)}.{case.get('classname')}")
    return _document(root)


def _document(root: ElementTree.Element) -> bytes:
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        for suite in root:
            suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml


def _describe(case: ElementTree.Element, clause: ClauseResult, report: Report) -> None:
    findings = report.findings_of(clause.id)
    tag = "failure" if report.is_red(clause) else "error" if report.leaves_a_gap(clause) else "skipped"
    if report.audit:
        findings = [each for each in facts.weighed(report) if each in findings]
    tell = headline if report.audit else difference
    summary = printable(tell(findings[0]) if findings else clause.reason or "")
    excuse = f" ({printable(clause.excused)})" if clause.excused else ""
    element = ElementTree.SubElement(case, tag, message=f"{clause.outcome}{excuse}: {summary}")
    element.text = "\n".join(printable(line) for finding in findings for line in _lines(finding, report))


def _lines(finding: Finding, report: Report) -> list[str]:
    if report.audit:
        return [facts.title(finding), *(f"{label}: {words}" for label, words in facts.of_finding(finding))]
    return [*explanation(finding), *(evidence.curl for evidence in finding.exchanges)]
