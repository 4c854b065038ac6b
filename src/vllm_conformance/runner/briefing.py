"""What the controlling process tells every process that runs clauses."""

from dataclasses import dataclass, field
from pathlib import Path

from vllm_conformance.options import RunOptions
from vllm_conformance.runner.budget import Budget


@dataclass(frozen=True)
class Briefing:
    """It goes to the workers in memory, since it holds the API key."""

    options: RunOptions
    folder: Path
    api_key: str | None = None
    budget: Budget = field(default_factory=Budget)
    recalled_only: list[str] = field(default_factory=list)
    """The senders that draw no cases of their own."""
