"""How far the `rollout.` clauses go on a server."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Depth:
    """The defaults are the aims. A probe lowers them to what the server admits and the time allows."""

    context: int = 40_960
    """The furthest position."""
    output: int = 32_768
    group: int = 64
    choices: int = 64
    """The largest `n`."""
    crowd: int = 256
    admitted: int = 256
    """How many sequences the engine runs at once, as far as the aim."""
    turns: int = 64
    room: int = 2**31
    """The tokens of KV cache that rollouts may hold at once."""
    seconds: float = 0.0
    """An estimate for all of them."""
    noise: float = 0.0
    """Between decoding and prefill beyond the first KV block, where attention's kernels round differently."""
    whole_rescoring: bool = True
    """Whether the server can safely be asked for the prompt logprobs of a long sequence."""


AIMS = Depth()
