"""What the page, summary.md and JUnit show at once, and what they fold or only point to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_conformance.results.answer import Answer, answer_of_changes, answer_of_matrix
from vllm_conformance.results.answer.faults import Fault
from vllm_conformance.results.answer.matrix import LASTING
from vllm_conformance.results.answer.unchecked import Unchecked
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Change, Changes
from vllm_conformance.results.harm import HARMS, Harm
from vllm_conformance.results.report import Breach, ClientResult, client_id

CODE = re.compile("`([^`]+)`")
"""How an answer's texts mark code."""
FLAG = re.compile(r"(?<![\w-])(--[a-z][a-z-]*)")

_MOST_SPELLED_OUT = 3
_A_GAP = re.compile(r"were not (compared|checked)|^Only the first \w+ checked")
_DOTS: dict[Harm | None, str] = {"silent": "●●●", "loud": "●●○", "cosmetic": "●○○"}


def of_a_diff(changes: Changes) -> tuple[Answer, Changes]:
    """A comparison keeps what it left out among its notes. Those move up, into the answer."""
    gaps = [each for each in changes.notes if _A_GAP.search(each)]
    parted = (each.removesuffix(".").partition(": ") for each in gaps)
    unchecked = [Unchecked(topic, reason or topic, []) for topic, _, reason in parted]
    rest = replace(changes, notes=[each for each in changes.notes if each not in gaps])
    return replace(answer_of_changes(changes), could_not_check=unchecked), rest


def without_client_notes(changes: Changes, clients: Sequence[ClientResult]) -> Changes:
    """A run's own list of clients has those notes."""
    starts = tuple(start for each in clients for start in (f"{each.name}: ", f"{each.name} ({each.version}) is broken"))
    return replace(changes, notes=[each for each in changes.notes if not each.startswith(starts)])


def of_a_matrix(cells: Sequence[Cell]) -> Answer:
    answer = answer_of_matrix(cells)
    unanswered = [each for each in cells if each.outcome in ("incomplete", "not-run")]
    gaps = [Unchecked(each.label, each.reason, [each.folder]) for each in unanswered]
    return replace(answer, could_not_check=gaps)


def harm_label(harm: Harm | None) -> str:
    """The dots show how grave it is without colour."""
    return f"{_DOTS[harm]} {HARMS[harm]}" if harm else "harm not stated"


def fault_label(fault: Fault) -> str:
    return "no fault is proven" if fault.is_a_loss else harm_label(fault.harm)


def tone(verdict: str, sentence: str, faults: Sequence[Fault] = ()) -> str:
    """A pass that excuses a fault is not green. A diff and a matrix know that only from a sentence."""
    excuses = any(each.standing == "excused" for each in faults) or LASTING in sentence
    return "excused" if verdict == "pass" and excuses else verdict


def evidence(breach: Breach) -> list[tuple[str, str]]:
    """Labelled lines."""
    expected = ("Relies on", f"`{breach.clause}`") if breach.clause else ("Expected", breach.assumption)
    return [expected, ("Observed", breach.observed)]


def untold_excuses(answer: Answer) -> list[Fault]:
    return [each for each in standing(answer, "excused") if each.headline not in answer.sentence]


def standing(answer: Answer, wanted: str) -> list[Fault]:
    return [each for each in answer.faults if each.standing == wanted]


def clauses_of(fault: Fault) -> list[str]:
    """Its clients' too. The one that shows it best comes first."""
    found = [name for each in fault.findings for name in (each.clause, *each.also_breaks)]
    return list(dict.fromkeys([*found, *fault.clauses, *(client_id(name) for name, _ in fault.breaches)]))


def faults_of(client: ClientResult, answer: Answer) -> list[Fault]:
    return [each for each in answer.faults if client.named and client.name in dict(each.breaches)]


def untold_breaches(client: ClientResult, answer: Answer) -> list[Breach]:
    told = [pair for fault in faults_of(client, answer) for pair in fault.breaches]
    return [each for each in client.breaches if (client.name, each) not in told]


def untold_problems(problems: Sequence[str], answer: Answer) -> list[str]:
    """The sentence may quote a problem, and in lower case."""
    said = " ".join([answer.sentence, *answer.next_steps]).lower()
    return [each for each in problems if each.lower().removesuffix(".") not in said]


def spelled_out(answer: Answer) -> list[Unchecked]:
    """The gaps whose reason the first screen has room for: those that make the verdict, or qualify the whole run."""
    weighty = (each for each in answer.could_not_check if each.needed or not (each.clauses or each.partial))
    return list(weighty)[:_MOST_SPELLED_OUT]


def only_named(answer: Answer) -> list[Unchecked]:
    """The other gaps."""
    spelled = spelled_out(answer)
    return [each for each in answer.could_not_check if each not in spelled]


def gap_words(gap: Unchecked) -> str:
    return gap.topic if gap.reason in gap.topic else f"{gap.topic}: {gap.reason}"


def topics(groups: Sequence[Unchecked], most: int = 12) -> str:
    names = list(dict.fromkeys(each.topic for each in groups))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@dataclass(frozen=True)
class ChangeList:
    title: str
    tone: str
    shown: list[Change]
    told: list[Change]
    """A fault tells each of these, so their names are enough."""
    folded: list[Change]

    @property
    def count(self) -> int:
        return len(self.shown) + len(self.told) + len(self.folded)

    @property
    def told_names(self) -> str:
        return ", ".join(dict.fromkeys(each.what for each in self.told))


def change_lists(changes: Changes, faults: Sequence[Fault] = ()) -> list[ChangeList]:
    """Those with something to show at once come first."""
    lists = []
    for section in changes.sections:
        shown, told, folded = [], [], []
        for change in section.changes:
            if section.fails and section.changes is not changes.lost and _is_told(change, faults):
                told.append(change)
            elif section.fails or change.matters or section.changes is changes.fixed:
                shown.append(change)
            else:
                folded.append(change)
        tone = "fail" if section.fails else "pass" if section.changes is changes.fixed else ""
        lists.append(ChangeList(section.title, tone, shown, told, folded))
    return sorted(lists, key=lambda each: (each.tone != "fail", not each.shown or each.tone == "pass"))


def _is_told(change: Change, faults: Sequence[Fault]) -> bool:
    """A change names a client and its version, or else clauses."""
    counted = [each for each in faults if each.standing == "counts"]
    if any(change.what.startswith(f"{name} (") for each in counted for name, _ in each.breaches):
        return True
    return set(change.what.split(", ")) <= {name for each in counted for name in clauses_of(each)}
