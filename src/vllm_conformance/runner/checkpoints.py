"""The checkpoints of `--weights`."""

from vllm_conformance.contract.target import Target
from vllm_conformance.runner.provision import Needs, Provision, without


def provide_checkpoints(needs: Needs) -> Provision:
    return without("checkpoints", "it pushes new weights to the server; give --weights auto")


def not_restored(why: str, target: Target) -> str:
    return (
        f"THE SERVER IS NOT ON THE WEIGHTS THAT IT BEGAN WITH: {why}. Before you use {target.url} again, restart it "
        "or push your weights to it."
    )
