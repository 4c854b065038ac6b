"""What the clauses that change a server's weights need to know about it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Updating:
    home: str = ""
    """The folder of the weights that the server began with."""
    unfit: dict[str, str] = field(default_factory=dict)
    """Folders that no server should take, by name. They are deleted when the run ends."""
    replicas: int = 1
    """Under data parallelism."""
    workers: int = 1
    """Of each replica."""
    has_lora: bool = False
    holds_tokens_back: bool = False
    """Its streams have a `--stream-interval`, so they do not show how far a paused request has come."""
    reload_harm: str | None = None
    """Why `reload_weights` is known to ruin this server."""
    vouched_for: bool = True
    """False if the weights that it began with may not be those in `home`."""
