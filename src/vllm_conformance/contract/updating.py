"""What the clauses that change a server's weights need to know about it."""

from dataclasses import dataclass, field

EMPTY, INCOMPLETE = "no-weights", "few-tensors"
"""The names in `Updating.unfit`."""


@dataclass(frozen=True)
class Updating:
    home: str = ""
    """The folder of the weights that the server began with, if the run has checkpoints."""
    unfit: dict[str, str] = field(default_factory=dict)
    """Folders that no server should take, by name. They are deleted when the run ends."""
    replicas: int = 1
    """Under data parallelism."""
    workers: int | None = None
    """Of each replica, if the server says."""
    has_lora: bool = False
    has_draft_weights: bool = False
    holds_tokens_back: bool = False
    """Its streams have a `--stream-interval`, so they do not show how far a paused request has come."""
    reload_harm: str | None = None
    """Why `reload_weights` is known to ruin this server."""
