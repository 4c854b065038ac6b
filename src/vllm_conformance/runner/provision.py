"""What checkpoints and adapters add to a run: files, the server's flags, and their entries in the target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vllm_conformance.contract.clause import Clause
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.options import RunOptions
from vllm_conformance.runner.scratch import Scratch
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.command import at_given_revision
from vllm_conformance.servers.hub import download_weights
from vllm_conformance.servers.install import Installation
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.connection import Connection


@dataclass(frozen=True)
class Needs:
    """What is known before the server starts."""

    options: RunOptions
    clauses: Sequence[Clause]
    entry: ModelEntry | None
    read_model: Callable[[], ModelFacts | None]
    """It may download, so with `--url` it is best left until the server has answered."""
    installation: Installation | None
    """`None` with `--url`."""
    scratch: Scratch
    say: Say
    add_note: Say = lambda text: None
    add_problem: Say = lambda text: None
    """For what was asked for and cannot be checked. The run goes on, and ends as incomplete."""

    def model_folder(self) -> Path:
        """The weights of `--model` on this machine, downloaded if need be."""
        assert self.entry
        if not self.entry.on_hub:
            return Path(model_location(self.entry))
        revision = at_given_revision(self.entry, [*self.entry.flags, *self.options.server_flags]).revision
        return Path(download_weights(self.entry.source, revision, self.say).folder)


@dataclass(frozen=True)
class Provision:
    complete: Callable[[Target, Connection], Target]
    """Called after the probes. It adds the folders, or the features that are absent."""
    flags: Sequence[str] = ()
    """For a server that the run starts. The entry's and the user's flags replace them."""
    environment: Mapping[str, str] = field(default_factory=dict)


def without(feature: Feature, reason: str) -> Provision:
    return Provision(lambda target, connection: target.lacking({feature: reason}))
