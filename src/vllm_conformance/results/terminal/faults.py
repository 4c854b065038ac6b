"""The faults on a summary: those that count, those that are excused, and vLLM's known ones."""

from collections import Counter
from collections.abc import Iterator, Sequence

from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.audit import facts
from vllm_conformance.results.audit.answer import share
from vllm_conformance.results.harm import HARMS, gravity
from vllm_conformance.results.report import Finding, is_client
from vllm_conformance.results.terminal.layout import INDENT, Room
from vllm_conformance.results.text import has_a_share
from vllm_conformance.results.words import counted

_MOST_CLIENTS = 3
_LONGEST_EXPECTED = 75


def counting(faults: Sequence[Fault], room: Room, in_full: int, in_a_line: int, depth: int) -> list[str]:
    """`depth` is how many lines each fact about a fault may take."""
    lines = []
    for nth, fault in enumerate(faults[:in_full], 1):
        number = f" {nth} of {len(faults)}" * (len(faults) > 1)
        lines += room.headed(f"Fault{number} ({_harm(fault)})", fault.headline, 2)
        for label, text, most in _facts(fault, depth):
            lines += room.wrap(f"{INDENT}{label + ':':10}", text, most)
    if rest := faults[in_full:]:
        lines += room.headed(f"{counted(len(rest), 'more fault')}", _by_harm(rest))
        lines += [line for fault in rest[:in_a_line] for line in room.item(_named(fault), 1)]
    return lines


def excused(faults: Sequence[Fault], room: Room, most: int) -> list[str]:
    """What breaks a client comes first, and vLLM's known faults last."""
    if not faults:
        return []
    shown = sorted(faults, key=lambda each: (not each.breaches, _is_known(each), gravity(each.harm)))[:most]
    lines = room.headed(f"{counted(len(faults), 'excused fault')}, still there", _by_harm(faults))
    for fault in shown:
        lines += room.item_ending_in(_named(fault, with_clause=False), f"({fault.excuse})")
    return lines


def known(faults: Sequence[Fault], room: Room, most: int) -> list[str]:
    if not faults:
        return []
    shown = [fault for fault in faults if fault.harm != "cosmetic"][:most]
    aside = "only --strict counts these" + "; see -v" * (len(shown) < len(faults))
    lines = room.headed(f"{counted(len(faults), 'known fault')} of vLLM ({aside})", _by_harm(faults))
    for fault in shown:
        its = next((each.known_fault for each in fault.findings if each.known_fault), None)
        fixed = f"(fixed in {its.fixed_in})" if its and its.fixed_in else ""
        named = f"{fault.headline} {fixed}".rstrip()
        whole = room.item(f"{named}. {its.workaround}") if its and its.workaround else []
        lines += whole if len(whole) == 1 else room.item_ending_in(fault.headline, fixed)
    return lines


def _facts(fault: Fault, depth: int) -> Iterator[tuple[str, str, int]]:
    finding = fault.findings[0] if fault.findings else None
    if finding:
        yield "Evidence", _evidence(finding, with_place=depth > 2), max(depth, 2)
        if cause := _cause(finding, fault.headline):
            yield "Cause", cause, depth
        if finding.rollouts:
            yield "Rollouts", f"{share(finding)}: {facts.some(finding.rollouts)}", depth
    elif fault.breaches:
        breach = fault.breaches[0][1]
        yield (
            "Evidence",
            breach.observed if breach.clause else _unmet(breach.assumption, breach.observed),
            max(depth, 2),
        )
    by_client = dict(reversed(fault.breaches))
    for name in (clients := _clients(fault))[:_MOST_CLIENTS]:
        does = "would crash" if by_client[name].breaks == "raises" else "would go on with wrong data"
        yield "Client", f"{name} {does}: {by_client[name].effect}", depth
    if others := clients[_MOST_CLIENTS:]:
        yield "Clients", f"it also breaks {', '.join(others)}", 1
    if finding and finding.known_fault:
        fixed = f", fixed in {finding.known_fault.fixed_in}" if finding.known_fault.fixed_in else ""
        yield "Known as", f"{finding.known_fault.id}{fixed}", 1
    if fault.clauses:
        named = ", ".join(fault.clauses[:2]) + f" and {len(fault.clauses) - 2} more" * (len(fault.clauses) > 2)
        if finding and has_a_share(finding) and not finding.rollouts:
            named += f"; seen in {len(finding.seen_in):,} of {finding.judged:,} replies"
        yield "Clause" + "s" * (len(fault.clauses) > 1), named, 1


def _cause(finding: Finding, headline: str) -> str:
    """Where the headline has told it, only its word and what more there is to say."""
    story = finding.likely_cause or ""
    start = story.partition(" (")[0]
    return f"{finding.cause or 'as above'}{story.removeprefix(start)}" if start and start in headline else story


def _evidence(finding: Finding, with_place: bool) -> str:
    """A long expected value must not push out the observed one."""
    expected = Room(_LONGEST_EXPECTED).clip(finding.expected)
    place = f" ({finding.where})" * bool(with_place and finding.where)
    if is_client(finding.clause) and finding.expected.startswith(finding.subject):
        return _unmet(finding.expected, finding.observed + place)
    subject = "" if finding.expected.startswith(finding.subject) else f"{finding.subject}: "
    return f"{subject}expected {expected}, observed {finding.observed}{place}"


def _unmet(assumption: str, observed: str) -> str:
    return f"the client assumes that {Room(_LONGEST_EXPECTED).clip(assumption)}; observed: {observed}"


def _clients(fault: Fault) -> list[str]:
    return list(dict.fromkeys(name for name, _ in fault.breaches))


def _is_known(fault: Fault) -> bool:
    return any(each.known_fault for each in fault.findings)


def _named(fault: Fault, with_clause: bool = True) -> str:
    if clients := _clients(fault):
        return f"breaks {', '.join(clients)}: {fault.headline}"
    return f"{fault.clauses[0]}: {fault.headline}" if with_clause and fault.clauses else fault.headline


def _harm(fault: Fault) -> str:
    return HARMS[fault.harm] if fault.harm else "harm not stated"


def _by_harm(faults: Sequence[Fault]) -> str:
    if len(faults) == 1:
        return f"{_harm(faults[0])}."
    counts = Counter(sorted((each.harm for each in faults), key=gravity))
    words = {"silent": "with silently wrong data", "loud": "with a loud failure", "cosmetic": "cosmetic"}
    return ", ".join(f"{count} {words.get(harm or '', 'of unstated harm')}" for harm, count in counts.items()) + "."
