"""Sends the long outputs, and says where they fall short of a trainer's."""

from vllm_conformance.contract.clause import Case
from vllm_conformance.contract.depth import AIMS
from vllm_conformance.contract.expect import note
from vllm_conformance.contract.target import Target
from vllm_conformance.families.rollout.cases import OPENING, reach
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.server import Server


def send_as_they_fit(server: Server, target: Target, case: Case) -> list[Reply]:
    """As many at once as the KV cache has room for."""
    at_once = max(target.depth.room // reach(target), 1)
    return [reply for start in range(0, len(case), at_once) for reply in server.send(case[start : start + at_once])]


def note_shortfall(what: str, reached: int, aim: int) -> None:
    if reached < aim:
        note(f"At this server's speed, time allowed {what} of {reached}, not {aim}. A larger --budget goes deeper.")


def note_reach(target: Target) -> None:
    note_shortfall("a context", reach(target), min(AIMS.context, target.context_length))


def note_length(target: Target, case: Case) -> None:
    note_reach(target)
    note_shortfall("outputs", case[0].params["max_tokens"], min(AIMS.output, reach(target) - OPENING))
    if all("max_tokens" in each.params for each in case):
        why = f"the server is configured to stop at {target.output_cap}"
        why = why if reach(target) == target.context_length else "they did not go to the end of the context"
        note(f"No long output went without max_tokens, since {why}.")


def note_groups(target: Target) -> None:
    note_shortfall("groups", target.depth.group, AIMS.group)
    if target.largest_n < target.depth.group:
        note(f"The server takes an n of {target.largest_n} at most, so only groups of separate requests were larger.")


def note_turns(target: Target, case: Case) -> None:
    note_reach(target)
    if len(case) == target.depth.turns:
        note_shortfall("a number of turns", len(case), AIMS.turns)
