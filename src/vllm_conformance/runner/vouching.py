"""Whether someone else's server has the weights of `--model`, which is asked before any are replaced."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_conformance.contract.expect import Ledger, recording_into
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.progress import mention
from vllm_conformance.reference.reference import reference_pass
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.process import Say
from vllm_conformance.servers.weights import fingerprint
from vllm_conformance.wire.completion import Reply


def fit_the_model(
    target: Target, entry: ModelEntry, device: str, dtype: str, say: Say, answers: Sequence[Reply]
) -> bool | None:
    """`None` if the reference cannot tell."""
    mention(say, "Checking that the server has the weights of --model, since those are what it will be left with")
    public = [target.dialect.read(replace(each.exchange, purpose="check")) for each in answers]
    try:
        reference = reference_pass(public, target, entry, device, dtype, say)
    except ConformanceError:
        return None  # The run's own pass reports why.
    with recording_into(trial := Ledger(lambda violation: None)):
        reference.of_prompts.expect("prompts", diagnosed=False)
        reference.of_outputs.expect("outputs", diagnosed=False)
    return not trial.failures if trial.checks else None


def started_on_the_model(target: Target, entry: ModelEntry) -> bool | None:
    """A trainer's weights that were saved and given as `--model` fit the answers, and a reload still discards them."""
    if (root := target.served_root) == entry.source:
        return True
    if root and (ours := fingerprint(entry)) and (theirs := fingerprint(ModelEntry("", root))):
        return ours.tensors == theirs.tensors
    return True if entry.on_hub else None
