"""Holds outputs that were sampled under adapters to the reference."""

from collections.abc import Sequence
from pathlib import Path

from vllm_conformance.checks.conditions import cold
from vllm_conformance.contract.expect import note
from vllm_conformance.contract.origin import Origin
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.adapters.answers import Baselines, expect_readable
from vllm_conformance.families.adapters.cases import is_a_rollout, probes_in, rollouts_in
from vllm_conformance.families.adapters.loading import Served
from vllm_conformance.reference.reference import Reference
from vllm_conformance.reference.scored import Scored
from vllm_conformance.servers.adapter_digest import adapter_digest
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request

SENDER = "adapters.applied"


def send_rollouts(served: Served, baselines: Baselines) -> None:
    """The reference sees an error in one module, which a comparison of two answers can miss."""
    batches = rollouts_in(served.requests)
    for batch in batches.values():
        _send(served, batch)
    if len(ours := probes_in(served.loaded)) < 2:
        return
    # The last adapter takes the name and the slot of the first, of which nothing may be left.
    probe, name = ours[-1], ours[0].extra["model"]
    former = served.policy_of(ours[0])
    if served.load(served.policy_of(probe), name, in_place=True).exchange.status == 200:
        answer = served.server.send_alone(cold(probe.with_extra(model=name)))
        if baselines.contradict(answer, former):  # A reload that did nothing is for `adapters.reload` to report.
            _send(served, [request.with_extra(model=name) for request in batches[probe.extra["model"]]])


def _send(served: Served, batch: Sequence[Request]) -> None:
    for request, reply in zip(batch, served.server.send(list(map(cold, batch))), strict=True):
        expect_readable(served, request, reply)


def expect_as_in_peft(reference: Reference, target: Target) -> None:
    rewritten = [name for name, origin in target.adapters.items() if _was_rewritten(origin)]
    sequences = [each for each in _sampled(reference) if each.span.policy.adapter not in rewritten]
    held = reference.expect_policies("logprobs against the reference", sequences)
    for name, origin in target.adapters.items():
        own = [each for each in sequences if each.span.policy.adapter == name and each.rows]
        if not held and origin.served_as:
            note(f"The server had {name} before the run. A finding about it stands only if {origin.folder} holds that.")
        as_base = [each.rivals[Policy()] for each in own if Policy() in each.rivals]
        if held and as_base and reference.gap(as_base) <= reference.tolerance.mean:
            note(f"The adapter {name} changes the logprobs no more than rounding does, so it would pass unapplied too.")
    if rewritten:
        raise ConformanceError(
            f"The files of {', '.join(rewritten)} have changed since the run began. Give a copy that nobody updates."
        )


def _sampled(reference: Reference) -> list[Scored]:
    """A forced output repeats one token. Rounding errs the same way at each, which would look like a bias."""
    ours = (each for each in reference.under_policies if each.source.exchange.sender == SENDER)
    return [each for each in ours if is_a_rollout(each.source.request)]


def _was_rewritten(origin: Origin) -> bool:
    """A folder that is gone is the reference's to report."""
    return bool(origin.digest) and adapter_digest(Path(origin.folder)) not in (None, origin.digest)
