"""A report as JUnit XML. It is red exactly when the verdict is not a pass."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from vllm_conformance.results import outline
from vllm_conformance.results.answer import Answer, answer_of
from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.audit import facts
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.report import ClauseResult, Finding, Report
from vllm_conformance.results.text import explanation, nothing_checked, printable


def junit_xml(report: Report) -> bytes:
    answer, root = answer_of(report), ElementTree.Element("testsuites")
    suite = _suite(root, answer, name="vllm-conformance", time=f"{report.seconds:.3f}")
    homes = [(_home(fault, report), fault) for fault in answer.faults]
    first = [home for home, fault in homes if fault.standing == "counts"]
    for clause in sorted(report.clauses, key=lambda each: first.index(each.id) if each.id in first else len(first)):
        family = clause.id.partition(".")[0]
        case = ElementTree.SubElement(suite, "testcase", classname=family, name=clause.id, time=f"{clause.seconds:.3f}")
        if clause.outcome != "pass":
            _describe(case, clause, homes, report)
    for section in report.changes.sections if report.changes else ():
        for change in section.changes if section.fails else ():
            case = ElementTree.SubElement(suite, "testcase", classname="changes", name=printable(change.what))
            ElementTree.SubElement(case, "failure", message=printable(f"{section.title}: {change.how}"))
    problems = [*report.problems, *(report.changes.problems if report.changes else ())]
    if problems := problems or nothing_checked(report):
        case = ElementTree.Element("testcase", classname="run", name="run")
        ElementTree.SubElement(case, "error", message=printable(" ".join(problems)))
        suite.insert(len(suite) if answer.verdict == "fail" else 1, case)
    ElementTree.SubElement(suite, "system-out").text = _text([_verdict(answer), *_after_the_sentence(answer)])
    _put_the_answer_first(root, answer, outline.untold_problems(problems, answer) if answer.verdict != "fail" else [])
    return _document(root)


def matrix_junit_xml(cells: Sequence[Cell], folder: Path) -> bytes:
    """One suite for each cell: a case for its verdict, and its own."""
    answer, root = outline.of_a_matrix(cells), ElementTree.Element("testsuites")
    for cell in cells:
        suite = _suite(root, answer, name=printable(cell.label))
        verdict = ElementTree.SubElement(suite, "testcase", classname="run", name="verdict")
        if cell.outcome != "pass":
            tag = "failure" if cell.outcome == "fail" else "error"
            ElementTree.SubElement(verdict, tag, message=printable(f"{cell.outcome}: {cell.reason}"))
        if cell.outcome != "not-run":
            with suppress(OSError, ElementTree.ParseError):
                suite.extend(ElementTree.parse(folder / cell.folder / "junit.xml").findall(".//testcase"))
        for case in suite.iter("testcase"):  # Many viewers ignore suites, and would merge the cells' cases.
            case.set("classname", f"{printable(cell.folder)}.{case.get('classname')}")
    _put_the_answer_first(root, answer)
    return _document(root)


def _suite(root: ElementTree.Element, answer: Answer, **attributes: str) -> ElementTree.Element:
    suite = ElementTree.SubElement(root, "testsuite", attributes)
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="answer", value=printable(answer.sentence))
    return suite


def _put_the_answer_first(root: ElementTree.Element, answer: Answer, problems: Sequence[str] = ()) -> None:
    """Few viewers show a property, and all show the first failure's message. Its own message moves into its text."""
    for red in [*root.iter("failure"), *root.iter("error")][:1]:
        red.text = f"{_text([*_after_the_sentence(answer), '', red.attrib['message']])}\n{red.text or ''}".strip()
        red.set("message", printable(" ".join([_verdict(answer), *problems])))


def _verdict(answer: Answer) -> str:
    return f"{answer.verdict.upper()}: {answer.sentence}"


def _after_the_sentence(answer: Answer) -> Iterator[str]:
    yield from (f"Next: {step}" for step in answer.next_steps)
    for fault in outline.standing(answer, "excused"):
        yield f"Excused, but still there: {fault.headline} ({fault.excuse})"
    for gap in outline.spelled_out(answer):
        yield f"Could not be checked: {outline.gap_words(gap)}"
    if others := outline.topics(outline.only_named(answer)):
        yield f"Could not be checked: {others}"
    if others := outline.topics(answer.does_not_concern):
        yield f"Does not apply here: {others}"


def _text(lines: Sequence[str]) -> str:
    return "\n".join(map(printable, lines))


def _document(root: ElementTree.Element) -> bytes:
    for attribute, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        for suite in root:
            suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml


def _home(fault: Fault, report: Report) -> str:
    """The clause whose case tells the fault. Viewers hide skipped cases, so it is a red one if there is any."""
    names, red = outline.clauses_of(fault), {each.id for each in report.clauses if report.is_red(each)}
    return min(names, key=lambda name: name not in red, default="")


def _describe(
    case: ElementTree.Element, clause: ClauseResult, homes: Sequence[tuple[str, Fault]], report: Report
) -> None:
    tag = "failure" if report.is_red(clause) else "error" if report.leaves_a_gap(clause) else "skipped"
    summaries, lines = [], []
    for home, fault in ((home, fault) for home, fault in homes if clause.id in outline.clauses_of(fault)):
        if home == clause.id:
            summaries.append(fault.headline)
            lines += [*_fault(fault, report), ""]
        else:
            summaries.append(f"the same fault as in {home}")
            lines += [f"See {home}: {fault.headline}.", ""]
    told = [finding for _, fault in homes for finding in fault.findings]
    for finding in (each for each in report.findings_of(clause.id) if each not in told):
        lines += _finding(finding, report)
    summary = summaries[0] if summaries and clause.checked else clause.reason or ""
    excuse = f" ({clause.excused})" if clause.excused else ""
    element = ElementTree.SubElement(case, tag, message=printable(f"{clause.outcome}{excuse}: {summary}"))
    element.text = _text(lines).strip()


def _fault(fault: Fault, report: Report) -> Iterator[str]:
    yield f"{outline.fault_label(fault)}: {fault.headline}."
    if fault.excuse or fault.age:
        yield f"Excused: {fault.excuse}" if fault.excuse else f"It was {fault.age}."
    for name, breach in fault.breaches:
        yield f"{name} would {breach.fate}: {breach.effect}"
        yield from (f"  {label}: {words}" for label, words in outline.evidence(breach))
    if fault.advice and not report.audit:
        yield f"What to do: {fault.advice}"
    for finding in fault.findings:
        yield from _finding(finding, report)


def _finding(finding: Finding, report: Report) -> list[str]:
    if report.audit:
        return [facts.title(finding), *(f"{label}: {words}" for label, words in facts.of_finding(finding))]
    rule, *rest = explanation(finding)
    return [f"{finding.clause}: {rule}", *rest, *(evidence.curl for evidence in finding.exchanges)]
