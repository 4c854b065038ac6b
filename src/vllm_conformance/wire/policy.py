"""Which weights a token should have come from."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Policy:
    """A checkpoint and perhaps an adapter, by their names in `Target.checkpoints` and `Target.adapters`."""

    weights: str = ""
    """Empty for the model of `--model`."""
    adapter: str = ""

    def __str__(self) -> str:
        weights = f"checkpoint {self.weights}" if self.weights else "the original weights"
        if not self.adapter:
            return weights
        return f"adapter {self.adapter}" + (f" on {weights}" if self.weights else "")


@dataclass(frozen=True)
class Span:
    """The part of an output that one policy generated. It lasts until the next span starts."""

    policy: Policy = Policy()
    start: int = 0
    """Its first token's place in the output. Prompt logprobs belong to the first span."""
    old_cache: bool = False
    """Keys and values of an earlier policy were kept on purpose, so its tokens are measured and not judged."""
