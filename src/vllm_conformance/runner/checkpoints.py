"""The checkpoints of `--weights`."""

from vllm_conformance.runner.provision import Needs, Provision, without


def provide_checkpoints(needs: Needs) -> Provision:
    return without("checkpoints", "it pushes new weights to the server; give --weights auto")
