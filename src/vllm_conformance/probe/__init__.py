"""Learns the `Target` from the wire before any clause runs. It judges nothing: a wrong reply is left to the clauses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.probe.adapters import probe_adapters
from vllm_conformance.probe.chat import probe_chat
from vllm_conformance.probe.control import WEIGHTS_KEPT, probe_control
from vllm_conformance.probe.depth import probe_depth
from vllm_conformance.probe.engine import no_prompt_logprobs
from vllm_conformance.probe.frontend import probe_frontend
from vllm_conformance.probe.megatron import Megatron, megatron_target, recognise_megatron
from vllm_conformance.probe.reach import Identity
from vllm_conformance.probe.reach import reach as reach_vllm
from vllm_conformance.probe.rendering import probe_rendering
from vllm_conformance.probe.survey import survey as survey_engine
from vllm_conformance.probe.tools import probe_tools
from vllm_conformance.probe.updating import probe_updating
from vllm_conformance.probe.vocabulary import probe_vocabulary
from vllm_conformance.progress import mention
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.hub import start_resident_worker
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.servers.process import Say
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.exchange import Recorder
from vllm_conformance.wire.server import Patience, Server

_PROBE_SECONDS = 120  # A server's first request may compile kernels.


@dataclass(frozen=True)
class Setup:
    """What is known of a server besides what it says itself."""

    entry: ModelEntry | None = None
    has_key: bool = False
    disruptive: bool = False
    timeout: float | None = None
    server_flags: Sequence[str] = ()
    render_url: str | None = None
    worker_urls: Sequence[str] = ()
    keeps_weights: bool = False
    """The weights in its memory may be a trainer's latest, and the user has not asked to have them reloaded."""
    sizes_rollouts: bool = False
    rollout_seconds: float | None = None
    """The part of the user's budget that they may take."""

    @property
    def seconds(self) -> float:
        return self.timeout or _PROBE_SECONDS


def identify(connection: Connection, setup: Setup) -> Identity | Megatron:
    """First contact. It is worth making before a model's files are fetched."""
    try:
        return reach_vllm(connection, setup.has_key, setup.entry.source if setup.entry else None)
    except ConformanceError:
        if found := recognise_megatron(connection, setup.seconds):
            return found
        raise


def probe(
    connection: Connection,
    model: ModelFacts | None,
    setup: Setup,
    open_recorder: Callable[[], Recorder],
    say: Say = lambda line: None,
    found: Identity | Megatron | None = None,
) -> Target:
    """Each probe adds the features that it finds absent. Nothing is recorded until the model is known to fit."""

    def probing(served_name: str, dialect: Dialect) -> Server:
        return Server(connection, open_recorder(), served_name, dialect, Patience(setup.seconds), "probe", "probe")

    found = found or identify(connection, setup)
    if model and model.has_chat_template:
        start_resident_worker()
    if isinstance(found, Megatron):
        target = _with_surroundings(megatron_target(connection, found, model, setup.seconds), setup)
        server = probing(target.served_name, target.dialect)
        mention(say, f"Probing Megatron at {connection.url}")
    else:
        vocabulary = probe_vocabulary(connection, found.served_name, model)
        server = probing(found.served_name, Dialect())
        if no_prompt_logprobs(found):
            server.precaution = lambda request: request.with_params(prompt_logprobs=None)
        mention(say, f"Probing vLLM {found.version or '(no version)'} at {connection.url}, serving {found.served_name}")
        target = survey_engine(server, found, vocabulary, setup.entry, model, setup.disruptive)
        target = probe_adapters(connection, found, replace(target, served_root=found.root))
        target = probe_control(server, _with_surroundings(target, setup), setup.disruptive, setup.has_key)
        target = probe_frontend(server, target).lacking(
            {"weight_reload": WEIGHTS_KEPT if setup.keeps_weights else None}
        )
        target = probe_updating(connection, found, target)
        if setup.sizes_rollouts:
            target = probe_depth(server, found, target, setup.rollout_seconds, setup.timeout)
    target = probe_chat(server, probe_rendering(server, target, setup.server_flags))
    return probe_tools(server, target, setup.entry)


def _with_surroundings(target: Target, setup: Setup) -> Target:
    return replace(
        target,
        render_url=setup.render_url,
        worker_urls=list(setup.worker_urls),
        model_location=model_location(setup.entry) if setup.entry else None,
        model_revision=setup.entry.revision if setup.entry else None,
    )
