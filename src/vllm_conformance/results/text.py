"""Wording shared by the views. Text from a server stays text in all of them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from vllm_conformance.results.report import ClauseResult, ClientResult, Finding, Report, Waiver, is_client


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey and XML forbids."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def for_a_log(line: str) -> str:
    """Also spells out the start of what GitHub Actions, Azure Pipelines or TeamCity would obey in a job's output."""
    return re.sub(
        r"(?<=#)#(?=\w*\[)|^ *:(?=:)", lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):x}", printable(line)
    )


def difference(finding: Finding) -> str:
    where = f"   ({finding.where})" if finding.where else ""
    return printable(f"{finding.subject}: expected {finding.expected}, observed {finding.observed}{where}")


def has_a_share(finding: Finding) -> bool:
    """A client makes each of its calls once, so "1 of 3 replies" would make a certain crash look occasional."""
    return bool(finding.seen_in) and not is_client(finding.clause)


def explanation(finding: Finding) -> list[str]:
    lines = [finding.rule, difference(finding)]
    if has_a_share(finding):
        lines.append(f"Seen in {len(finding.seen_in)} of {finding.judged} replies.")
    if finding.likely_cause:
        word = f" ({finding.cause})" if finding.cause else ""
        lines.append(f"Likely cause{word}: {finding.likely_cause}.")
    if fault := finding.known_fault:
        upstream = f"; {fault.upstream}" if fault.upstream else ""
        lines.append(f"Known fault {fault.id}: {fault.title} (vLLM {fault.releases}{upstream}).")
    if finding.also_breaks:
        lines.append(f"Also breaks {', '.join(finding.also_breaks)}.")
    return lines


def reasons(report: Report) -> list[str]:
    """Why the verdict is what it is, `report.problems` aside. Only our own words and counts, so it needs no quoting."""
    faulty = [clause for clause in report.clauses if clause.outcome in ("fail", "known")]
    counted = [clause for clause in faulty if report.is_red(clause)]
    excused = [clause for clause in faulty if clause.excused]
    named = [client.status for client in report.clients if client.named]
    counts = {
        "Named clients that break": named.count("broken"),
        "Clauses that fail": sum(clause.outcome == "fail" for clause in counted),
        "Clauses with known faults, which --strict counts": sum(clause.outcome == "known" for clause in counted),
        "Clauses that should have been checked and were not": sum(map(report.leaves_a_gap, report.clauses)),
        "Named clients that could not be checked": named.count("unchecked"),
        "Clauses with known faults, which only --strict would count": len(faulty) - len(counted) - len(excused),
        "Clauses whose faults are excused": len(excused),
        "Expired waivers": sum(waiver.status == "expired" for waiver in report.waivers),
    }
    if report.problems and not report.server and report.checked_nothing:
        return ["The run has not reached a server, so no clause was checked."]
    lines = [f"Since the baseline: {report.changes.headline}."] if report.changes else []
    lines += [f"{label}: {count}." for label, count in counts.items() if count]
    return [*lines, tally(report)]


def tally(report: Report) -> str:
    """How much was checked. Only our own words and counts."""
    if report.checked_nothing:
        return nothing_checked(report)[0]
    checked = sum(clause.checked for clause in report.clauses)
    return f"Clauses that hold: {report.outcomes['pass']} of the {checked} checked."


def nothing_checked(report: Report) -> list[str]:
    """One sentence, if that is so."""
    if not report.checked_nothing:
        return []
    others = any(clause.checked for clause in report.clauses)
    return ["No clause that was asked for was checked." if others else "No clause was checked."]


def depth(report: Report) -> str:
    """Only our own words and counts. It is empty in older runs."""
    wording = {
        "longest_output": "outputs of {:,} tokens",
        "longest_context": "a context of {:,}",
        "largest_group": "groups of {:,}",
        "largest_crowd": "{:,} requests in flight",
        "most_turns": "{:,} turns",
    }
    parts = [words.format(report.depth[key]) for key, words in wording.items() if report.depth.get(key)]
    return ", ".join(parts).replace(" 1 turns", " 1 turn").replace(" 1 requests", " 1 request")


def limits_used(clauses: Sequence[ClauseResult]) -> str:
    """For each limit, the largest share of it that a clause which holds has taken. It is empty in older runs."""
    most: dict[str, tuple[float, str]] = {}
    for clause in (each for each in clauses if each.outcome == "pass"):
        for limit, share in clause.tolerance_used.items():
            most[limit] = max(most.get(limit, (share, clause.id)), (share, clause.id))
    ranked = sorted(most.items(), key=lambda pair: -pair[1][0])
    return ", ".join(f"{limit} {share:.0%} ({name})" for limit, (share, name) in ranked)


def policy_gaps(reference: dict[str, Any]) -> list[tuple[str, int, str, str]]:
    """For each checkpoint or adapter: its name, its tokens, their mean |d| from it, and from the nearest other."""
    return [
        (
            each["name"] + ", on a kept cache" * each["old_cache"],
            each["tokens"],
            f"{each['mean_abs_diff']:.4f}",
            "" if each["from_the_nearest_other"] is None else f"{each['from_the_nearest_other']:.4f}",
        )
        for each in reference.get("policies", ())
    ]


def weighed_findings(report: Report) -> list[tuple[Finding, str | None]]:
    """Each with its excuse, if every clause that it breaks has one. A name of 0.1.0: the views use `faults` now."""
    excuses = {clause.id: clause.excused for clause in report.clauses}
    found = [
        (finding, excuses.get(finding.clause) if all(map(excuses.get, finding.also_breaks)) else None)
        for finding in report.findings
    ]
    return sorted(found, key=lambda pair: (bool(pair[1]), pair[0].outcome != "fail"))


def weighed_clients(report: Report) -> list[ClientResult]:
    order = ["broken", "unchecked", "works"]
    return sorted(report.clients, key=lambda client: (not client.named, order.index(client.status)))


def weighed_waivers(report: Report) -> list[Waiver]:
    order = ["expired", "unneeded", "unchecked", "applied"]
    return sorted(report.waivers, key=lambda waiver: order.index(waiver.status))


def not_checked(report: Report) -> list[tuple[bool, str, list[str]]]:
    """Clause ids by reason, after whether they leave the run incomplete. Those that do come first."""
    groups: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for clause in report.clauses:
        if not clause.checked:
            groups[report.leaves_a_gap(clause), clause.reason or "no reason was recorded"].append(clause.id)
    return sorted(((gap, reason, ids) for (gap, reason), ids in groups.items()), key=lambda group: not group[0])


def subject(report: Report) -> str:
    """What was tested, as far as the run got to know it."""
    version = report.server.get("version")
    url = report.server.get("url") or report.settings.get("url")
    server = f"vLLM {version}" if version else report.settings.get("vllm") or url
    model = (report.settings.get("model") or {}).get("name") or report.server.get("served_name")
    return " · ".join(map(str, filter(None, [server, model, report.settings.get("variant")]))) or "an unknown server"
