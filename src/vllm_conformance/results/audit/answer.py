"""The sentence that every view of an audit begins with: who is off, why, and in how many rollouts."""

import re

from vllm_conformance.results.report import Finding, Report
from vllm_conformance.results.words import counted as counted

LOGPROBS = "audit.logprobs"
_FIGURES = r" \(((that takes )?the mean gap|[\d,]+ of [\d,]+ draws) [^()]*\)"
_FULL_STOP = r"\. (?=[A-Z])"


def answer(report: Report) -> str:
    red = [each for each in report.findings if report.fails(each.outcome) and not each.excused]
    lacks = what_it_lacks(report)
    if red:
        parts = [headline(red[0]), *_more(red[1:]), *_sample(report)]
    elif report.changes and (worse := next((each for each in report.changes.sections if each.fails), None)):
        first = worse.changes[0]
        parts = [f"this is worse than the baseline ({worse.title.lower()}: {first.what}, {first.how})"]
    else:
        found = [*_without_a_counted_fault(report), *_left_out(report)]
        parts, lacks = ([f"the audit is not whole: {lacks[0]}", *found], []) if lacks else (found, [])
    sentence = "; ".join([*parts, *(f"and the audit is not whole: {each}" for each in lacks[:1])])
    return f"{sentence[0].upper()}{sentence[1:]}."


def headline(finding: Finding) -> str:
    """With neither capital nor full stop."""
    among = f" in {share(finding)}" if finding.rollouts else ""
    if finding.cause == "trainer":  # Its story says who is off.
        return f"{among.strip()} {why(finding)}".strip()
    who = "the engine is off" if finding.clause == LOGPROBS else "the engine's output is wrong"
    return f"{who}{among}: {why(finding)}"


def why(finding: Finding) -> str:
    """The start of its story without the figures, and whatever else in it says which flag to change."""
    story = finding.likely_cause or f"{finding.subject}: expected {finding.expected}, observed {finding.observed}"
    first, *others = re.split(_FULL_STOP, re.sub(_FIGURES, "", story))
    return "; ".join([first, *(_within_a_sentence(each) for each in others if " --" in each)])


def _within_a_sentence(words: str) -> str:
    return re.sub(r"^[A-Z](?=[a-z]+ )", lambda first: first[0].lower(), words.removesuffix("."))


def share(finding: Finding) -> str:
    return f"{len(finding.rollouts):,} of {counted(max(finding.judged, len(finding.rollouts)), 'rollout')}"


def what_it_lacks(report: Report) -> list[str]:
    """Each without its details."""
    problems = [_within_a_sentence(re.split(f"(?<=checked): |{_FULL_STOP}", each)[0]) for each in report.problems]
    gaps = [each for each in report.clauses if report.leaves_a_gap(each)]
    own = [*problems, *(f"{each.id} could not be checked, since {each.reason}" for each in gaps)]
    return own or ["its baseline was incomplete"] * bool(report.changes and report.changes.problems)


def _more(findings: list[Finding]) -> list[str]:
    if not findings:
        return []
    names = ", ".join(dict.fromkeys(each.cause or each.clause for each in findings))
    return [f"there {'is' if len(findings) == 1 else 'are'} {counted(len(findings), 'more finding')} ({names})"]


def _sample(report: Report) -> list[str]:
    read, sampled = (report.audit["rollouts"][name] for name in ("read", "sampled"))
    return [f"--budget let a random sample of {sampled:,} of the {read:,} rollouts be scored"] * (sampled < read)


def _left_out(report: Report) -> list[str]:
    rollouts = report.audit["rollouts"]
    parts = []
    if 0 < rollouts["compared"] < rollouts["sampled"]:
        parts.append(f"{counted(rollouts['sampled'] - rollouts['compared'], 'other')} could not be compared")
    if late := report.audit["left_out"].get("memory"):
        parts.append(f"the memory was too small to compare the last tokens of {counted(late['sequences'], 'rollout')}")
    return parts


def _without_a_counted_fault(report: Report) -> list[str]:
    if findings := report.findings:
        excuse = findings[0].excused or "a known fault"
        return [
            f"nothing new was found, but {headline(findings[0])} [{excuse}]",
            *_more(findings[1:]),
            *_sample(report),
        ]
    gap, rollouts = report.audit["gap"], report.audit["rollouts"]
    compared = f"the {counted(rollouts['compared'], 'rollout')} compared"
    if rollouts["sampled"] < rollouts["read"]:
        compared = f"a random sample of {rollouts['compared']:,} of the {rollouts['read']:,} rollouts"
    if gap["engine"] is None:
        return []
    sizes = f"the engine's logprobs differ from transformers' by {gap['engine']:.2g} nats on average"
    if gap["trainer"] is not None:
        sizes += f" and the trainer's by {gap['trainer']:.2g}"
    if gap["rounding"] is None or gap["healthy"] is None:
        return [f"no fault was found in {compared}: {sizes}"]
    precision = report.audit["reference"]["rounding"]
    rounding = f"rounding in {precision['precision']} explains {'an estimated ' * precision['estimated']}"
    rounding += f"{gap['rounding']:.2g}"
    if not gap["above_rounding"]:
        return [f"all is rounding in {compared}: {sizes}, and {rounding}"]
    return [
        f"all is rounding and noise in {compared}: {sizes}, and {rounding} ({gap['healthy']:.2g} with allowed noise)"
    ]
