"""Where a checkpoint or an adapter of a run came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    folder: str
    """Absolute. A derived one is deleted when the run ends."""
    seed: int | None = None
    """If the run derived it from the model. The same seed derives it again."""
    served_as: str | None = None
    """The name of an adapter that the server had loaded before the run."""
    rank: int | None = None
    """Of a derived adapter. It takes this too to derive it again."""
    digest: str | None = None
    """Of the weights of a user's adapter, when the run began."""
