"""What a run remembers of a server's weights, from before its first update to its end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.control import Way
from vllm_conformance.wire.policy import Policy


@dataclass
class Custody:
    fit_the_model: Callable[[Sequence[Reply]], bool | None] = lambda answers: None
    """Whether these are the answers of `--model`; `None` if there is no reference to tell."""
    started_on_the_model: Callable[[], bool | None] = lambda: True
    """Whether the folder that the server was started on holds `--model`; `None` if we cannot read it."""
    in_place_from: str = ""
    """The path that a reload of the same weights needs, if it needs one."""
    first_answers: list[Reply] = field(default_factory=list)
    answers: dict[str, dict[Policy, tuple[Way | None, Sequence[Reply]]]] = field(default_factory=dict)
    """For each set of requests: each checkpoint's first answers, and the way by which it had come."""
    version: str | None = None
    checksums: dict[str, str] | None = None
    vouched_for: bool = False
    """Whether the weights that it began with are known to be those on disk."""
    obstacle: str | None = None
    """Why it must get no update."""
    astray: str | None = None
    """Why the server may not be on the weights that it began with. It is set before anything is changed."""
    given_up: bool = False
    """They could not be put back, so only a restart helps."""
    loaded: set[str] = field(default_factory=set)
    """The folders that the server has shown it can read."""
    broken: set[Way] = field(default_factory=set)
    """Ways that have a finding. Clauses that may choose avoid them, so that one fault gives one finding."""
