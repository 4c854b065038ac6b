"""Everything known about the server and model under test. Strategies take their sizes from it."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import msgspec
from packaging.version import InvalidVersion, Version

from vllm_conformance.contract.depth import AIMS, Depth
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.contract.origin import Origin
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.contract.updating import Updating
from vllm_conformance.wire.dialect import Dialect
from vllm_conformance.wire.request import Request, Route

Feature = Literal[
    "generate",
    "chat",
    "completions",
    "tokenize",
    "responses",
    "pooling",
    "render",
    "derender",
    "render_server",
    "chat_template",
    "reasoning",
    "reasoning_parser",
    "tool_parser",
    "images",
    "streams",
    "abort",
    "metrics",
    "dev_routes",
    "disruption",
    "weight_reload",
    "checkpoints",
    "weight_transfer",
    "weight_versions",
    "odd_updates",
    "bad_updates",
    "reload_proof",
    "gpu_transport",
    "offload",
    "one_api_process",
    "runner_v2",
    "prompt_logprobs",
    "api_key",
    "workers",
    "megatron",
    "sampling",
    "logit_bias",
    "min_p",
    "stop_strings",
    "n",
    "alternatives",
    "normalised_logprobs",
    "chosen_ids",
    "sampling_mask",
    "greedy",
    "unfiltered",
    "teacher_scoring",
    "teacher_rows",
    "trace_replay",
    "batched_masks",
    "split_seeded_prompts",
    "prefix_cache",
    "chunked_prefill",
    "small_cache",
    "speculation",
    "adapters",
    "adapter_loading",
    "base_reload",
    "routed_experts",
    "routing_replay",
    "model_facts",
    "reference",
    "deep",
    "own_traffic",
]
"""What a server may lack without fault. `needs` and `Target.has` take these names."""

CHAT_OPENING = "Go"
OVERWHELMING_BIAS = 100.0


def release_of(version: str | None) -> Version | None:
    """The release that a build belongs to, or `None` for a fork or nightly with a version of its own."""
    try:
        release = Version(Version(version or "").base_version)
    except InvalidVersion:
        return None
    return release if release >= Version("0.20") else None


@dataclass(frozen=True)
class Word:
    """A space and a short word, which the tokenizer keeps as one ordinary token."""

    id: int
    text: str


@dataclass(frozen=True)
class ChatFrame:
    """What the chat template puts around a user message made of words."""

    system: list[dict[str, Any]]
    ids_before: list[int]
    ids_after: list[int]


@dataclass(frozen=True)
class LogprobsMode:
    processed: bool = False
    logits: bool = False

    def __str__(self) -> str:
        return f"{'processed' if self.processed else 'raw'}_{'logits' if self.logits else 'logprobs'}"


@dataclass(frozen=True)
class Precision:
    dtype: str = "bfloat16"
    """Also where the server does not say."""
    quantised: str | None = None
    """What is, such as `fp8 weights`."""
    bits: int | None = None
    """Of what is quantised: 8, or 4 for anything coarser."""

    def __str__(self) -> str:
        return f"{self.bits} bits" if self.bits else self.dtype


@dataclass(frozen=True)
class Target:
    """What the run has learned about the server and its model."""

    url: str
    served_name: str
    version: str | None
    context_length: int
    block_size: int
    max_logprobs: int
    max_choices: int
    dialect: Dialect
    mode: LogprobsMode
    """Its `processed` and `logits` say which of vLLM's four logprobs modes this is."""
    mode_detected: bool
    declared_mode: str | None
    """The mode in the server's own configuration, where it shows that."""
    absent: dict[str, str]
    """Each absent feature, with the reason."""
    model: ModelFacts | None
    """`None` without `--model`."""
    text_ids: list[int]
    """Some English prose, as token ids."""
    words: list[Word]
    chat_frame: ChatFrame | None
    tolerance: Tolerance
    seconds_per_token: float
    seed: int = 0
    """Turns the words and text that even a fixed case is made of."""
    nightly: bool = False
    """Strategies then draw longer prompts and larger batches."""
    output_cap: int | None = None
    """The configured limit on an output whose `max_tokens` is omitted."""
    prefill_chunk: int | None = None
    cache_blocks: int | None = None
    frontend: str = "python"
    """Or `rust`, `router`, `dynamo` or `megatron`."""
    render_url: str | None = None
    """A `vllm launch render` server for the same model."""
    worker_urls: list[str] = field(default_factory=list)
    """The servers behind a router."""
    abort_path: str | None = None
    model_location: str | None = None
    """The Hugging Face id or folder of `--model`."""
    model_revision: str | None = None
    on_a_cpu: bool = False
    """True only if the server says so."""
    max_kl: float | None = None
    """The user's own limit on the rollouts' KL from the reference."""
    served_root: str | None = None
    """The id or folder that `/v1/models` says the served model was loaded from."""
    precision: Precision = Precision()
    depth: Depth = AIMS
    checkpoints: dict[str, Origin] = field(default_factory=dict)
    """Those of `--weights`, by name."""
    adapters: dict[str, Origin] = field(default_factory=dict)
    """Those of `--adapter`, by name."""
    updating: Updating = field(default_factory=Updating)
    served_adapters: list[str] = field(default_factory=list)
    """The adapters that `/v1/models` listed when the run began."""
    max_adapter_rank: int | None = None
    """Its `--max-lora-rank`, where it shows that."""
    adapter_slots: int | None = None
    """Its `--max-loras`, likewise."""
    adapter_staging: str | None = None
    """A folder of the run's own, which clauses rewrite to load one adapter after another from the same path."""
    irrelevant: list[str] = field(default_factory=list)
    """The absent features that do not concern this server. The other absent ones could not be checked."""

    def __post_init__(self) -> None:
        # JSON drops the mark of a reason, so the list carries it to other processes.
        marked = [name for name, why in self.absent.items() if isinstance(why, Irrelevant) or name in self.irrelevant]
        object.__setattr__(self, "irrelevant", marked)
        object.__setattr__(self, "absent", self.absent | {name: Irrelevant(self.absent[name]) for name in marked})

    def has(self, feature: Feature) -> bool:
        return feature not in self.absent

    def why_without(self, features: Iterable[Feature]) -> str | None:
        """The reason for one of them that is absent. One that does not concern the server goes first, since no
        remedy for the others would help."""
        reasons = [self.absent[each] for each in features if each in self.absent]
        return min(reasons, key=lambda why: not isinstance(why, Irrelevant), default=None)

    def lacking(self, reasons: Mapping[Feature, str | None]) -> Self:
        """A copy in which each feature that has a reason is absent. An earlier reason stands."""
        added: dict[str, str] = {feature: reason for feature, reason in reasons.items() if reason}
        return replace(self, absent=added | self.absent)

    @property
    def is_audit(self) -> bool:
        """Whether it is only what was stated of the engine behind some saved rollouts."""
        return self.frontend == "audit"

    @property
    def routes(self) -> list[Route]:
        """Generate, and chat if the server has it."""
        return ["generate", "chat"] if self.has("chat") else ["generate"]

    @property
    def largest_n(self) -> int:
        """`max_choices` is as many as most clauses ask for, and is below four only if the server allows no more."""
        return self.max_choices if self.max_choices < 4 else max(self.max_choices, self.depth.choices)

    @property
    def eos_ids(self) -> list[int]:
        """Empty without `--model`."""
        return list(self.model.eos_ids) if self.model else []

    @cached_property
    def ordinary_ids(self) -> frozenset[int]:
        """Ids that cannot be an EOS, even when the model's EOS ids are unknown."""
        return frozenset([*self.text_ids, *(word.id for word in self.words)])

    @cached_property
    def release(self) -> Version | None:
        return release_of(self.version)

    def is_at_least(self, release: str) -> bool:
        """False for a fork with a version of its own."""
        return self.release is not None and self.release >= Version(release)

    def is_before(self, release: str) -> bool:
        """False for a fork with a version of its own, too."""
        return self.release is not None and not self.is_at_least(release)

    @property
    def shifts_scores(self) -> bool:
        """Whether a neutral request's scores differ from the model's logprobs by a constant at each position: they
        are logits, or they are normalised over a `top_k` that the server insists on."""
        return self.mode.logits or not self.has("unfiltered")

    @property
    def leaks_masks(self) -> bool:
        """Before 0.31, one request's `allowed_token_ids` can confine another in its batch, ours or someone else's."""
        return not self.is_at_least("0.31")

    @property
    def masks_alone(self) -> bool:
        """Such a server that also refuses `logit_bias` can be forced only one request at a time."""
        return self.leaks_masks and not self.has("logit_bias")

    def confining(self, token_ids: Sequence[int]) -> dict[str, Any]:
        """Parameters under which only these ids are generated."""
        if self.leaks_masks and self.has("logit_bias"):
            return {"logit_bias": {str(token_id): OVERWHELMING_BIAS for token_id in token_ids}}
        return {"allowed_token_ids": list(token_ids)}

    @cached_property
    def filler(self) -> list[Word]:
        """Words to fill the context. Every long prompt starts with them, so the prefix cache computes them once."""
        return random.Random(0).choices(self.words, k=self.context_length)

    def chat(self, content: str) -> Request:
        """A chat request with this one user message."""
        system = self.chat_frame.system if self.chat_frame else []
        return Request("chat", messages=[*system, {"role": "user", "content": content}])

    def saying(self, route: Route, words: Sequence[Word]) -> Request:
        """A request whose prompt holds these words. Its ids are known, on chat too if the frame is."""
        ids = [word.id for word in words]
        if route != "chat":
            return Request(route, ids)
        frame, request = self.chat_frame, self.chat(CHAT_OPENING + "".join(word.text for word in words))
        return replace(request, prompt=frame.ids_before + ids + frame.ids_after) if frame else request

    @property
    def framed_routes(self) -> list[Route]:
        """The routes on which a prompt's ids can be known in advance."""
        return self.routes if self.chat_frame else ["generate"]

    def of_length(self, route: Route, length: int) -> Request:
        frame = self.chat_frame or ChatFrame([], [], [])
        if route == "chat":
            return self.saying(route, self.filler[: length - len(frame.ids_before) - len(frame.ids_after)])
        return Request(route, (frame.ids_before + [word.id for word in self.filler[:length]])[:length])

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return msgspec.convert(data, cls)
