"""Faults that show on the user's own lines."""

from faults.registry import breaks


@breaks("rollout.own-traffic", kind=11, flags=["--sampling", '{{"min_tokens": 4, "max_tokens": 4}}'])
def outputs_end_before_min_tokens(call):
    if call.params.get("min_tokens"):
        call.params.update(min_tokens=0, max_tokens=3)
