"""Pairs each seeded fault with the clause that must catch it."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import ANY

SEEDED = []


@dataclass(frozen=True)
class Fault:
    edit: Callable
    clause: str
    kind: int
    server: str
    rare: bool
    cause: str | None
    with_model: bool
    every_path: bool
    flags: tuple[str, ...]
    environment: dict | None
    probed: bool
    in_engine: str | None
    extended: bool
    senders: tuple[str, ...]
    parts_at: float | None
    word: str | None

    @property
    def name(self):
        return self.in_engine or self.edit.__name__


def breaks(
    clause,
    *,
    kind,
    server="dense",
    rare=False,
    cause=None,
    with_model=False,
    every_path=False,
    flags=(),
    environment=None,
    probed=False,
    in_engine=None,
    extended=False,
    senders=(),
    parts_at=None,
    word=ANY,
):
    """`kind` is a key of `KINDS`. A `rare` fault needs the nightly profile. The finding must suggest `cause`,
    and give `word` as its cause for programs.

    With `every_path` the fault also sees render, pause and the other routes. In `flags`, for the run,
    `{url}` is the proxy's. A `probed` fault changes what the probes find, so its quick proof probes through it too.
    `in_engine` names a fault of `engine_plugin/`. An `extended` one takes too long for the test command.
    The quick proof of a reply rule takes the replies of `senders`, or else of all the traffic.
    The finding must say that the logprobs part near `parts_at`, a share of the context.
    """

    def register(edit):
        details = server, rare, cause, with_model, every_path, tuple(flags), environment, probed
        SEEDED.append(Fault(edit, clause, kind, *details, in_engine, extended, tuple(senders), parts_at, word))
        return edit

    return register


KINDS = {
    1: "tokens or logprobs lost",
    2: "logprob meaning",
    3: "decode disagrees with rescoring",
    4: "prompt logprobs corrupt",
    5: "batch neighbours interfere",
    6: "unusable logprobs",
    7: "routed experts wrong",
    8: "routed experts missing or shifted",
    9: "hidden defaults",
    10: "choices lost",
    11: "stop boundary wrong",
    12: "abort and pause",
    13: "stale state",
    14: "token round trip breaks",
    15: "one request kills the engine",
}
