"""The screens without -v: the answer first, and then as much as fits. What is left out is counted."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vllm_conformance.results import figures
from vllm_conformance.results.answer import Answer, answer_of, answer_of_changes, answer_of_matrix
from vllm_conformance.results.audit import facts
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Changes
from vllm_conformance.results.report import ClientResult, Report
from vllm_conformance.results.terminal import faults, wording
from vllm_conformance.results.terminal.layout import INDENT, Room, paragraphs
from vllm_conformance.results.text import for_a_log

_MORE = "; -v shows more"
_MODE_FLAG = "--logprobs-mode"
_STATUS = {"works": "works", "broken": "would break", "unchecked": "could not be checked"}


class Extent(NamedTuple):
    """How much of each part a screen has."""

    in_full: int
    """Faults that count."""
    in_a_line: int
    """Further faults that count or are excused, changes, problems and gaps."""
    known: int
    depth: int
    """Lines for one fact about a fault or a change."""
    aside: int
    """Lines for one that does not bear on the verdict. With 0 it is left out."""
    spaced: bool = True


_EXTENTS = [
    Extent(3, 8, 6, 4, 3),
    Extent(3, 6, 4, 3, 2),
    Extent(3, 5, 2, 3, 2),
    Extent(3, 5, 0, 2, 1),
    Extent(2, 5, 0, 2, 1),
    Extent(1, 4, 0, 2, 1),
    Extent(1, 3, 0, 2, 1, spaced=False),
    Extent(1, 2, 0, 2, 0, spaced=False),
    Extent(1, 1, 0, 1, 0, spaced=False),
]
_HEIGHT_OF_A_PASS = 32
"""With the progress of a slow server above it, that makes at most 45 lines."""


def report_summary(report: Report, folder: Path, room: Room) -> list[str]:
    """For a run, a score, a replay, an audit or an upgrade."""
    answer = answer_of(report)
    counting, excused, known = (
        [each for each in answer.faults if each.standing == standing] for standing in ("counts", "excused", "known")
    )

    verdict = f"Verdict:  {report.verdict.upper()} ({wording.counts(report)}) in {report.seconds:.0f} s"

    def blocks(extent: Extent) -> list[list[str]]:
        # Beside a fault that counts the known ones are a distraction, and in a small window so is all the rest.
        of_vllm = faults.known(known, room, 0 if counting else extent.known)
        about = (_of_the_audit if report.audit else _of_the_server)(report, room, extent)
        about += _waivers_and_notes(report, answer, room, extent)
        if counting and not extent.aside:
            of_vllm, about = [], about[:1] * (extent != _EXTENTS[-1])
        return [
            _head(answer, room),
            [*_problems(report.problems, answer, room, extent), *_next_steps(answer, room)],
            _unchecked(report, answer, room, extent),
            faults.counting(counting, room, extent.in_full, extent.in_a_line, extent.depth),
            _changes(report.changes, answer, room, extent, told=bool(counting)) if report.changes else [],
            [*faults.excused(excused, room, extent.in_a_line), *of_vllm],
            [
                *about,
                for_a_log(f"Results:  {folder}"),
                verdict + _MORE * (len(verdict + _MORE) <= room.width),
            ],
        ]

    return _fitted(blocks, Room(room.width, min(room.height, _HEIGHT_OF_A_PASS)) if report.verdict == "pass" else room)


def changes_summary(changes: Changes, room: Room) -> list[str]:
    answer = answer_of_changes(changes)
    return _fitted(
        lambda extent: [
            _head(answer, room),
            _next_steps(answer, room),
            _changes(changes, answer, room, extent, told=False),
            [*_some("Note", changes.notes, room, extent), f"Verdict:  {changes.verdict.upper()}{_MORE}"],
        ],
        room,
    )


def matrix_summary(cells: Sequence[Cell], folder: Path, room: Room) -> list[str]:
    answer = answer_of_matrix(cells)
    order = ["fail", "incomplete", "not-run", "pass"]
    worst_first = sorted(cells, key=lambda cell: order.index(cell.outcome))

    def blocks(extent: Extent) -> list[list[str]]:
        shown, rest = worst_first[: 3 * extent.in_a_line], worst_first[3 * extent.in_a_line :]
        told = [room.wrap(f"{each.outcome.upper():11}", f"{each.label}: {each.reason}", extent.depth) for each in shown]
        return [
            _head(answer, room),
            _next_steps(answer, room),
            [*chain(*told), *([f"More cells: {_tally(rest)}"] if rest else [])],
            [for_a_log(f"Results:  {folder}"), f"Verdict:  {answer.verdict.upper()} (cells: {_tally(worst_first)})"],
        ]

    return _fitted(blocks, room)


def _tally(cells: Sequence[Cell]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(cell.outcome for cell in cells).items())


def _fitted(blocks: Callable[[Extent], list[list[str]]], room: Room) -> list[str]:
    """The fullest screen that fits, or else the shortest."""
    for extent in _EXTENTS:
        parts = blocks(extent)
        screen = paragraphs(*parts) if extent.spaced else [line for part in parts for line in part]
        if sum(1 + max(len(line) - 1, 0) // room.width for line in screen) <= room.height:  # A command may run over.
            break
    return screen


def _head(answer: Answer, room: Room) -> list[str]:
    return room.headed(answer.verdict.upper(), answer.sentence)


def _next_steps(answer: Answer, room: Room) -> list[str]:
    steps = [line for step in answer.next_steps for line in room.step(step)]
    return ["What to do next:", *steps] if steps else []


def _problems(problems: Sequence[str], answer: Answer, room: Room, extent: Extent) -> list[str]:
    """The first is whole, since its end may say how to mend it."""
    said = " ".join([answer.sentence, *answer.next_steps, *(each.reason for each in answer.could_not_check)]).lower()
    untold = [each for each in problems if each.lower().removesuffix(".") not in said]
    first = room.labelled("Problem", untold[0]) if untold else []
    return [*first, *_some("Problem", untold[1:], room, extent)]


def _some(label: str, texts: Sequence[str], room: Room, extent: Extent, others: int = 0) -> list[str]:
    shown = texts[: min(extent.in_a_line // 2, 2)]
    found = [line for text in shown for line in room.labelled(label, text, extent.depth)]
    if rest := len(texts) - len(shown) + others:
        found += room.labelled(f"{label}s", f"{rest}{' more' * bool(shown)} (see -v)")
    return found


def _unchecked(report: Report, answer: Answer, room: Room, extent: Extent) -> list[str]:
    """What leaves the run incomplete or qualifies its verdict comes with its reason."""
    weighty = [each for each in answer.could_not_check if each.needed or not each.clauses]
    explained = weighty[: max(extent.in_a_line, 2)]
    topics = list(dict.fromkeys(each.topic for each in answer.could_not_check if each not in explained))
    found = [f"{wording.OPEN}:"] * bool(explained)
    found += [line for each in explained for line in room.item(wording.unchecked(each), max(extent.depth, 2) + 1)]
    found += room.listing(
        f"{INDENT}- Also" if explained else wording.OPEN, topics, max(extent.aside + (answer.verdict == "pass"), 1)
    )
    aside = list(dict.fromkeys(each.topic for each in answer.does_not_concern))
    return [*found, *room.listing(wording.aside(report), aside, min(extent.aside, 2))] if extent.aside else found


def _changes(changes: Changes, answer: Answer, room: Room, extent: Extent, told: bool) -> list[str]:
    """`told` says that the faults behind its regressions and broken clients are on the screen already."""
    found = _problems(changes.problems, answer, room, extent)
    found += room.headed("Changes", f"{changes.before} -> {changes.after}", 1)
    others = []
    for section in changes.sections:
        weighty = [each for each in section.changes if section.fails or each.matters]
        if told and (section.changes is changes.regressed or section.changes is changes.broken_clients):
            names = list(dict.fromkeys(each.what for each in weighty))
            found += room.listing(f"{INDENT}- {section.title}", names, 1)
            continue
        shown = weighty[: extent.in_a_line]
        for each in shown:
            found += room.item(f"{section.title}: {each.what}: {each.how}", extent.depth)
        if rest := len(section.changes) - len(shown):
            others.append(f"{section.title.lower()} ({rest})")
    if others:
        found += room.item(f"Changes that -v lists: {', '.join(others)}")
    if changes.drift and (extent.aside > 1 or changes.drift.mean > changes.drift.noise):
        found += room.item(f"Logprobs of the same tokens moved by {changes.drift}")
    return found if changes.sections or changes.drift else [*found, *room.item("None was found.")]


def _of_the_server(report: Report, room: Room, extent: Extent) -> list[str]:
    told = {
        "Server": wording.server(report.server) if report.server else "",
        "Logprobs": figures.logprobs_mode(report.server),
        "Gap": figures.logprob_gap(report.reference),
        "": figures.past_thresholds(report.reference),
        "Clients": ", ".join(f"{each.name} {_STATUS[each.status]}" for each in report.clients if each.named),
    }
    if others := [each.name for each in report.clients if each.status == "broken" and not each.named]:
        unnamed = f"{', '.join(others)} would break, which counts only with --client"
        told["Clients"] = "; ".join(filter(None, [told["Clients"], unnamed]))
    return _labelled(list(told.items()), room, extent)


def _of_the_audit(report: Report, room: Room, extent: Extent) -> list[str]:
    told = [*facts.of_the_audit(report), ("Metrics", figures.audit_past_thresholds(report.audit))]
    return _labelled(sorted(told, key=lambda each: each[0] not in ("Read", "Logprobs")), room, extent)


def _labelled(told: Sequence[tuple[str, str]], room: Room, extent: Extent) -> list[str]:
    """The first two say what was checked, so even the shortest screen has them."""
    if not extent.aside:
        return [line for label, text in told[:2] if text for line in room.labelled(label, text, 1)]
    return [line for label, text in told if text for line in room.labelled(label, text, extent.aside + 1)]


def _note_on(client: ClientResult, note: str) -> str:
    """The caution also says when another logprobs mode matters, which is why it did not fail the run."""
    return client.caution if client.caution and _MODE_FLAG in note else f"{client.name}: {note}"


def _waivers_and_notes(report: Report, answer: Answer, room: Room, extent: Extent) -> list[str]:
    """A waiver that holds is told with its fault. A note on one clause or client is a detail, and is only counted,
    unless the client wants other logprobs than the server gives."""
    expired, unneeded = (
        [each for each in report.waivers if each.status == status] for status in ("expired", "unneeded")
    )
    names = {*(clause.id for clause in report.clauses), *(client.name for client in report.clients)}
    of_clients = [_note_on(client, note) for client in report.clients if client.named for note in client.notes]
    notes = list(dict.fromkeys([*report.notes, *of_clients, *(report.changes.notes if report.changes else ())]))
    is_advised = any(_MODE_FLAG in step for step in answer.next_steps)
    weighty = [
        note
        for note in notes
        if note.partition(" ")[0].rstrip(",:") not in names
        or (note in of_clients and _MODE_FLAG in note and not is_advised)
    ]
    return [
        *_some("Waiver", list(map(wording.waiver, [*expired, *unneeded])), room, extent),
        *_some("Note", weighty, room, extent, len(notes) - len(weighty)),
    ]
