"""`surface.json`: what a comparison needs from a run, so that it never has to read the whole recording."""

from dataclasses import dataclass, field


@dataclass
class Member:
    count: int = 0
    types: list[str] = field(default_factory=list)


@dataclass
class Shape:
    """The objects that stood at one place in the replies."""

    count: int = 0
    members: dict[str, Member] = field(default_factory=dict)


@dataclass
class Surface:
    replies: dict[str, Shape] = field(default_factory=dict)
    request_fields: dict[str, str] = field(default_factory=dict)
    """Each with its type, if the server has an OpenAPI page."""
    flags: dict[str, str] = field(default_factory=dict)
    """Each that `vllm serve` offers, with what it takes, if the run started the server."""
    scores: dict[str, list[float]] = field(default_factory=dict)
    """The logprobs of the texts that every run scores."""
    sent: list[str] = field(default_factory=list)
    """Digests of requests that the reply rules judged: the first of each sender, and all that came from other runs."""
