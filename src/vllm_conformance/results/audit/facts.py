"""What every view says of an audit after the answer, as labelled lines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_conformance.results.audit.advice import advice
from vllm_conformance.results.audit.answer import LOGPROBS, counted, share
from vllm_conformance.results.report import Finding, Report

Fact = tuple[str, str]

_MOST_NAMED, _LONGEST_NAME = 5, 120
_NEARBY = "a nearby checkpoint would look like this noise, so give any that you suspect as a second --model"
_FORMATS = {"vllm-conformance": "our own format"}


def weighed(report: Report) -> list[Finding]:
    """Those that count come first."""
    return sorted(report.findings, key=lambda each: bool(each.excused) or not report.fails(each.outcome))


def title(finding: Finding) -> str:
    return f"{finding.clause}: {finding.subject}"


def of_finding(finding: Finding) -> list[Fact]:
    fault = finding.known_fault
    facts = {
        "Cause": finding.cause or "none of the known ones",
        "Why": finding.likely_cause or finding.rule,
        "Evidence": f"expected {finding.expected}; observed {finding.observed}",
        "Rollouts": finding.rollouts and f"{share(finding)}: {some(finding.rollouts)}",
        "Clearest": finding.where,
        "Known": fault and f"{fault.id}: {fault.title} (vLLM {fault.releases})",
        "Also": finding.also_breaks and f"it breaks {', '.join(finding.also_breaks)}",
        "Excused": finding.excused,
        "Next": advice(finding),
    }
    return [(label, text) for label, text in facts.items() if text]


def name_of(label: object) -> str:
    text = str(label)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME // 2]}…{text[-_LONGEST_NAME // 2 :]}"


def some(labels: Sequence[object], most: int = _MOST_NAMED) -> str:
    rest = f" and {len(labels) - most:,} more in report.json" if len(labels) > most else ""
    return ", ".join(map(name_of, labels[:most])) + rest


def of_the_audit(report: Report) -> list[Fact]:
    audit, mode = report.audit, report.audit["logprobs_mode"]
    return [
        *(("Fits", each) for each in _checkpoints(report)),
        *(("Routing", each) for each in _replay(audit.get("routing", {}))),
        *(("Limit", each) for each in [_NEARBY] if not report.findings and audit["gap"]["above_rounding"]),
        ("Read", _read(audit)),
        ("Logprobs", f"{mode['mode']} ({mode['known']})"),
    ]


def _read(audit: dict[str, Any]) -> str:
    files, rollouts, tokens = audit["files"], audit["rollouts"], audit["tokens"]
    formats = ", ".join(dict.fromkeys(_FORMATS.get(each["format"], each["format"]) for each in files if each["format"]))
    source = files[0]["name"] if len(files) == 1 else counted(len(files), "file")
    read = f"{counted(rollouts['read'], 'rollout')} with {counted(tokens['read'], 'trained token')} from {source}"
    model = audit["models"][0]
    if (rollouts["compared"], tokens["compared"]) == (rollouts["read"], tokens["read"]):
        return f"{read} ({formats}); all were compared with {model}"
    compared = f"{counted(rollouts['compared'], 'rollout')} with {counted(tokens['compared'], 'token')}"
    compared += f" ({tokens['compared'] / max(tokens['read'], 1):.2%} of the tokens) were compared with {model}"
    if rollouts["sampled"] < rollouts["read"]:
        unscored = rollouts["read"] - rollouts["sampled"]
        compared += f", as a random sample; --budget left {unscored:,} whose logprobs were NOT compared"
    return f"{read} ({formats}); {compared}"


def _replay(routing: dict[str, Any]) -> Iterator[str]:
    def told(own: float, replayed: float, what: str) -> str:
        gain = f"would recover {1 - replayed / own:.0%}" if replayed < own else "would not help"
        return f"replaying {what} {gain}: the mean gap is {replayed:.2g} with it and {own:.2g} without"

    if gap := routing.get("gap"):
        yield f"over {counted(routing['tokens'], 'token')}, {told(gap['own_routing'], gap['replayed'], 'it as saved')}"
    if "realigned" in (gap := routing.get("gap_at_fault", {})):
        yield f"in the rollouts at fault, {told(gap['own_routing'], gap['realigned'], 'it once it is put right')}"


def _checkpoints(report: Report) -> Iterator[str]:
    if len((audit := report.audit)["models"]) == 1:
        return
    at_fault = len({nth for finding in report.findings_of(LOGPROBS) for nth in finding.seen_in})
    explanations, groups = audit.get("explanations", []), defaultdict(list)
    if (healthy := audit["rollouts"]["compared"] - at_fault) > 0:
        yield f"{counted(healthy, 'rollout')}: {audit['models'][0]}, as far as the tokens can show"
    for each in (each for each in explanations if each["cause"] in ("other-weights", None)):
        groups[", then ".join(name for name, *_ in each["parts"]) or each["explanation"]].append(each)
    for words, members in sorted(groups.items(), key=lambda pair: -len(pair[1]))[:_MOST_NAMED]:
        named = some([each["rollout"] for each in members], 3)
        first = members[0]
        example = f"; in {name_of(first['rollout'])}, {parts(first)}" if len(first["parts"]) > 1 else ""
        yield f"{counted(len(members), 'rollout')} ({named}): {words}{example}"
    if groups and len(explanations) < at_fault:
        yield f"those counts cover {len(explanations):,} of the {at_fault:,} rollouts at fault"
    if len(groups) > _MOST_NAMED:
        yield f"{counted(len(groups) - _MOST_NAMED, 'other pattern')}, in audit.explanations of report.json"


def parts(explanation: dict[str, Any]) -> str:
    return ", ".join(f"positions {first:,} to {last:,} fit {name}" for name, first, last in explanation["parts"])


def metrics_heading(metrics: dict[str, Any]) -> str:
    sides = "the engine's logprobs against the trainer's"
    if metrics["against"] == "reference":
        sides = "the engine's logprobs against transformers', since the trainer's were not saved"
    dropped = f", without {metrics['not_finite']:,} that are not finite" if metrics["not_finite"] else ""
    return f"{sides}, over {counted(metrics['tokens'], 'token')}{dropped} (their limits do not decide the verdict)"


def metrics_lines(metrics: dict[str, Any]) -> list[Fact]:
    """One for each trainer."""
    lines = defaultdict(list)
    for each in metrics["values"]:
        limit = "" if each["limit"] is None else f" ({'OVER its ' * each['over_limit']}limit {each['limit']:g})"
        lines[each["trainer"]].append(f"{each['name']} {each['value']:.4g}{limit}")
    return [(trainer, ", ".join(values)) for trainer, values in lines.items()]


def subject(report: Report) -> str:
    files = report.audit["files"]
    return f"audit of {name_of(files[0]['name']) if len(files) == 1 else counted(len(files), 'file')}"
