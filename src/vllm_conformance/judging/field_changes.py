"""Which of the changed fields matter: those that a named client trips over."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from vllm_conformance.judging.clients.reading import part_of
from vllm_conformance.results.changes import Change
from vllm_conformance.results.report import Breach, ClientResult


def tie_to_clients(fields: Sequence[Change], clients: Sequence[ClientResult]) -> list[Change]:
    """Returns the changes, those that matter first. A client's breach learns what its missing field has become."""
    mattering: list[Change] = []
    for client in clients:
        for nth, breach in enumerate(client.breaches):
            if (change := _change_behind(breach, fields)) is None:
                continue
            successor = _successor(change, fields)
            mattering += filter(None, [change, successor] if client.named else [])
            if successor and breach.field:
                old, new = _name(change), _name(successor)
                because = f"`{old}` became `{new}` in {part_of(breach.field)}"
                remedy = f"To move on, change {client.name} to read `{new}` where it reads `{breach.field}`."
                client.breaches[nth] = replace(breach, because=because, remedy=remedy)
    marked = [replace(each, matters=each in mattering) for each in fields]
    return sorted(marked, key=lambda each: not each.matters)


def _change_behind(breach: Breach, fields: Sequence[Change]) -> Change | None:
    """An assumption begins with its route, as in "generate, streamed: ...", and so does a change."""
    route, streamed, _ = breach.assumption.partition(": ")[0].partition(", streamed")
    kind = "stream" if streamed else "reply"
    return next((each for each in fields if each.what == f"{route} {kind}: {breach.field}"), None)


def _successor(change: Change, fields: Sequence[Change]) -> Change | None:
    place = change.what.removesuffix(_name(change))
    beside = (each for each in fields if each.how.startswith("added") and each.what == place + _name(each))
    added = {_name(each): each for each in beside} if change.how == "removed" else {}
    return next((added[name] for name in get_close_matches(_name(change), added, 1)), None)


def _name(change: Change) -> str:
    return change.what.rpartition(" ")[2].rpartition(".")[2]
