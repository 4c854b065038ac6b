"""What the servers are asked for. A batch's lines state what the engine really did; `cases.py` misstates it."""

from dataclasses import dataclass, field, replace

GPU_NOISE = 0.04


@dataclass(frozen=True)
class Batch:
    params: dict = field(default_factory=dict)
    processed: bool = False
    """Whether the server has `--logprobs-mode processed_logprobs`."""
    noise: float = GPU_NOISE
    fault: str | None = None
    """One of `engine_plugin/`."""
    turns: tuple[str | None, ...] = (None,)
    """The checkpoint that generates each part of the output. `None` is the model itself."""
    tools: bool = False
    """Whether a tool's tokens stand between the turns."""
    group: int = 1
    """How many rollouts share a prompt."""
    count: int | None = None
    prompt_length: int = 16
    length: int | None = None
    tasks: tuple[str, ...] = ()
    """Chat messages, each with a gap for a noun. Without any, the prompts are pieces of prose."""
    trainer_temperature: float | None = None
    """With one, the lines also have the logprobs of the model itself in transformers, in bfloat16."""


_COOL, _QWEN = {"temperature": 0.7}, {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
BRIEF = ("Name one {}.", "In one sentence, what is a {}?", "Describe a {}.")
"""Many answers to these end by themselves."""
_STORIES = Batch(
    tasks=("Begin a strange story about a {}.", "Write a poem about a {}.", "Invent a legend about a {}."),
    group=4,
    length=40,
    trainer_temperature=1.0,
)
_LATE = Batch(count=4, prompt_length=340, length=160)
_RAW = {
    "plain": Batch(trainer_temperature=1.0),
    "quiet": Batch(noise=0),
    "many": Batch(count=200, prompt_length=6, length=16),
    "cool": Batch(_COOL),
    "hot": Batch({"temperature": 1.2}, noise=0),
    "top-k": Batch({"top_k": 20}),
    "top-p": Batch({"top_p": 0.9}),
    "min-p": Batch({"min_p": 0.05}, noise=0),
    "filters": Batch(_QWEN),
    "greedy": Batch({"temperature": 0.0}),
    "groups": Batch(group=8),
    "one-seed": Batch({"seed": 7}, group=8),
    "endings": Batch(tasks=BRIEF),
    "turns": Batch(turns=(None,) * 3, tools=True, trainer_temperature=1.0),
    "long": Batch(count=4, length=480),
    "positions-stop": replace(_LATE, fault="positions_stop_growing"),
    "wrong-block": replace(_LATE, fault="decoding_reads_a_wrong_block_late"),
    "far": Batch(turns=("far",)),
    "step": Batch(turns=("step",), trainer_temperature=1.0),
    "tiny-step": Batch(turns=("tiny-step",)),
    "far-then-own": Batch(turns=("far", None)),
    "own-then-step": Batch(turns=(None, "step")),
}
_PROCESSED = {
    **{name: _RAW[name] for name in ("hot", "top-k", "top-p", "min-p", "filters", "greedy")},
    "cool": Batch(_COOL, trainer_temperature=0.7),
    "cool-untempered-trainer": Batch(_COOL, trainer_temperature=1.0),
    "groups": Batch({"temperature": 0.8, "top_p": 0.95}, group=8),
    "turns": replace(_RAW["turns"], params=_COOL, trainer_temperature=0.7),
    "penalty": Batch({"repetition_penalty": 1.3}),
    "stories": _STORIES,
    "stories-top-k": replace(_STORIES, params={"top_k": 20}, count=8),
}
BATCHES = _RAW | {f"processed-{name}": replace(batch, processed=True) for name, batch in _PROCESSED.items()}

SIZES = {"mini-qwen3": (48, 64), "mini-qwen3-moe": (48, 64), "smollm2": (24, 48)}
"""The number and length of a batch's rollouts, where it does not say."""
COMPACT_SIZE = (16, 48)
COMPACT = {
    "mini-qwen3": [
        *("plain", "quiet", "many", "cool", "top-k", "top-p", "greedy", "groups", "one-seed", "endings", "turns"),
        *("positions-stop", "far", "step", "far-then-own", "own-then-step"),
        *("processed-cool", "processed-top-k", "processed-top-p", "processed-filters", "processed-penalty"),
    ],
    "mini-qwen3-moe": ["plain", "turns", "step", "processed-filters"],
}
"""The batches that are kept in `recorded/rollouts/`."""
