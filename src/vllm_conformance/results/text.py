"""Wording shared by the views. Text from a server stays text in all of them."""

from vllm_conformance.results.report import Finding


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey and XML forbids."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def difference(finding: Finding) -> str:
    where = f"   ({finding.where})" if finding.where else ""
    return printable(f"{finding.subject}: expected {finding.expected}, observed {finding.observed}{where}")


def explanation(finding: Finding) -> list[str]:
    lines = [finding.rule, difference(finding), f"Seen in {len(finding.seen_in)} of {finding.judged} replies."]
    if finding.likely_cause:
        lines.append(f"Likely cause: {finding.likely_cause}.")
    if fault := finding.known_fault:
        upstream = f"; {fault.upstream}" if fault.upstream else ""
        lines.append(f"Known fault {fault.id}: {fault.title} (vLLM {fault.releases}{upstream}).")
    if finding.also_breaks:
        lines.append(f"Also breaks {', '.join(finding.also_breaks)}.")
    return lines
