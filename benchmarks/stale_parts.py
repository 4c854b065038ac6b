"""Whether every part of a derived checkpoint or adapter shows when it alone is left stale, or unapplied.

usage: python benchmarks/stale_parts.py MODEL weights|adapter [EVERY [SEQUENCES]]

EVERY=5 tries every fifth part. There are 8 SEQUENCES of 32 sampled tokens by default.

transformers in bfloat16, with a GPU's noise on its logits, plays the server. It is compared with transformers in
float32 on one logprob for each sampled token. A gap is the mean difference, and a share above 1 is a failure by the
product's own rules. An MoE is judged twice: with the reference's own routing, and with the server's replayed.
"""

import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor

from vllm_conformance.checks.closeness import rule_on_mean, rule_on_sequence
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.reference.adapter import adapted
from vllm_conformance.reference.jobs import REPLAYABLE
from vllm_conformance.reference.replay import replaying
from vllm_conformance.reference.rounding import _Float32Kernels
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.derived import derive_adapter, derive_checkpoint
from vllm_conformance.servers.model_facts import model_location

PROMPT, OUTPUT = 12, 32
GPU_NOISE = 0.04
RANKS = (16, 6)
"""Those of `--adapter auto` on a server with the default `--max-lora-rank`."""


@dataclass(frozen=True, order=True)
class Outcome:
    share: float
    gap: float
    part: str


class Trial:
    """Sequences that the reference has sampled, and the limits that a healthy server earns on them."""

    def __init__(self, reference: Any, healthy: Any, sequences: int = 8, replay: bool = False) -> None:
        torch.manual_seed(0)
        self._reference, self._replay = reference, replay
        size = reference.config.get_text_config().vocab_size
        prompts = torch.randint(size // 8, size // 2, (sequences, PROMPT))
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
        self._tokens = reference.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=OUTPUT, **sampling
        )
        self._expected = self._logprobs(reference, 0.0)
        self.rounding = float(self._differences(healthy, 0.0).mean())
        free_routing = not replay and any("experts" in name for name, _ in reference.named_parameters())
        explained = self._differences(healthy, GPU_NOISE).ravel()
        self.limits = Tolerance.for_reference(GPU_NOISE, "float32", free_routing, {}).fitted(explained)

    def judge(self, server: Any, part: str = "") -> Outcome:
        sizes = self._differences(server, GPU_NOISE)
        rulings = [rule_on_mean(sizes.ravel(), self.limits), *(rule_on_sequence(row, self.limits) for row in sizes)]
        return Outcome(max(each.share for each in rulings if each), float(sizes.mean()), part)

    def each_replaced(self, server: Any, groups: Mapping[str, list[tuple[Tensor, Tensor]]]) -> list[Outcome]:
        """In turn, the first tensor of each pair in a group takes the values of the second. The weakest come first."""
        outcomes = []
        for name, pairs in groups.items():
            kept = [own.clone() for own, _ in pairs]
            for own, other in pairs:
                own.copy_(other)
            outcomes.append(self.judge(server, name))
            for (own, _), values in zip(pairs, kept, strict=True):
                own.copy_(values)
        return sorted(outcomes)

    def _differences(self, server: Any, noise: float) -> Any:
        if not self._replay:
            return np.nan_to_num(np.abs(self._logprobs(server, noise) - self._expected), nan=1e4)
        routing = np.zeros((*self._tokens[:, 1:].shape, server.config.num_hidden_layers, 0), np.int64)
        picks: dict[int, Tensor] = {}

        def record(layer: int) -> Any:
            return lambda *call: picks.update({layer: next(each for each in call[2] if not each.is_floating_point())})

        routers = [(name, each) for name, each in server.named_modules() if type(each).__name__.endswith("TopKRouter")]
        hooks = [each.register_forward_hook(record(int(re.findall(r"\d+", name)[0]))) for name, each in routers]
        served = self._logprobs(server, noise)
        for hook in hooks:
            hook.remove()
        by_layer = [picks.get(layer, picks[max(picks)]) for layer in range(routing.shape[2])]
        with replaying(self._reference, list(torch.stack(by_layer, 1).numpy().reshape(*routing.shape[:3], -1))):
            return np.nan_to_num(np.abs(served - self._logprobs(self._reference, 0.0)), nan=1e4)

    @torch.no_grad()
    def _logprobs(self, model: Any, noise: float) -> Any:
        with _Float32Kernels():
            logits = model(self._tokens[:, :-1], use_cache=False, logits_to_keep=OUTPUT).logits.float()
        logits += noise * torch.randn_like(logits)
        return logits.log_softmax(-1).gather(-1, self._tokens[:, PROMPT:, None])[..., 0].double().numpy()


def load(folder: Path, dtype: torch.dtype) -> Any:
    kind = type(transformers.AutoConfig.from_pretrained(folder))
    takes_images = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=dtype).eval()


def parts(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The language model's tensors, with the experts that transformers has stacked taken apart again."""
    for name, parameter in model.named_parameters():
        if re.search("vision|connector|projector", name):
            continue
        if parameter.dim() < 3 or "conv" in name:
            yield name, parameter.data
            continue
        for expert, matrix in enumerate(parameter.data):
            halves = matrix.chunk(2) if "gate_up" in name else [matrix]
            yield from ((f"{name}[{expert}][{half}]", values) for half, values in enumerate(halves))


def stale(trial: Trial, server: Any, old: Any, every: int = 1) -> list[Outcome]:
    """Each tensor alone, and each layer as a whole."""
    groups: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for (name, own), (_, other) in zip(parts(server), parts(old), strict=True):
        groups[name] = [(own, other)]
        if layer := re.match(r".*?\.\d+(?=\.)", name):
            groups.setdefault(layer[0], []).append((own, other))
    return trial.each_replaced(server, dict(list(groups.items())[::every]))


def unapplied(trial: Trial, server: Any, every: int = 1) -> list[Outcome]:
    found = [(name.partition(".lora_B"), each.data) for name, each in server.named_parameters() if ".lora_B" in name]
    return trial.each_replaced(server, {name[0]: [(own, torch.zeros_like(own))] for name, own in found[::every]})


def show(title: str, outcomes: list[Outcome]) -> None:
    for kind, of_experts in (("", False), (" of an expert", True)):
        if some := [each for each in outcomes if (".experts." in each.part) == of_experts]:
            caught, median = sum(each.share > 1 for each in some), np.median([each.share for each in some])
            print(f"  {title}{kind}: {caught} of {len(some)} show, with a median share of {median:.1f}")
            for each in some[:2]:
                print(f"    gap {each.gap:.3f}, share {each.share:.1f}: {each.part}", flush=True)


def begin(title: str, reference: Any, server: Any, sequences: int = 8, replay: bool = False) -> Trial:
    trial = Trial(reference, server, sequences, replay)
    healthy = trial.judge(server)
    print(
        f"{title}: rounding gap {trial.rounding:.3f}, with noise {healthy.gap:.3f} (share {healthy.share:.1f}); "
        f"limits: mean {trial.limits.mean:.3f}, sequence {trial.limits.sequence:.3f}, token {trial.limits.token:.2f}"
    )
    return trial


def measure_weights(model: Path, scratch: Path, every: int, sequences: int) -> None:
    derive_checkpoint(model, scratch, 1)
    old = load(model, torch.bfloat16)
    begin("the original", load(model, torch.float32), old, sequences)
    reference, server = load(scratch, torch.float32), load(scratch, torch.bfloat16)
    for replay in (False, True)[: 1 + (reference.config.model_type in REPLAYABLE)]:
        trial = begin("derived, routing replayed" if replay else "derived", reference, server, sequences, replay)
        if not replay:
            print(f"  in float16: gap {trial.judge(load(scratch, torch.float16)).gap:.3f}")
            print(f"  all stale: gap {trial.judge(old).gap:.2f}")
        show("one stale tensor", stale(trial, server, old, every))


def measure_adapter(model: Path, scratch: Path, every: int, sequences: int) -> None:
    reference, server = load(model, torch.float32), load(model, torch.bfloat16)
    begin("the base", reference, server, sequences)
    for seed, rank in enumerate(RANKS, 1):
        derive_adapter(model, scratch, seed, rank)
        with adapted(reference, scratch), adapted(server, scratch):
            trial = begin(f"rank {rank}", reference, server, sequences)
            show("one unapplied module", unapplied(trial, server, every))
        print(f"  all unapplied: gap {trial.judge(server).gap:.2f}")
        with adapted(half := load(model, torch.float16), scratch):
            print(f"  in float16: gap {trial.judge(half).gap:.3f}")


def main(name: str, kind: str, every: str = "1", sequences: str = "8") -> None:
    transformers.logging.disable_progress_bar()
    entry, patterns = resolve_model(name), ["*.json", "*.safetensors"]
    folder = (
        snapshot_download(entry.source, revision=entry.revision, allow_patterns=patterns)
        if entry.on_hub
        else model_location(entry)
    )
    with tempfile.TemporaryDirectory() as scratch:
        measure = measure_weights if kind == "weights" else measure_adapter
        measure(Path(folder), Path(scratch), int(every), int(sequences))


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[2] not in ("weights", "adapter") or not all(map(str.isdigit, sys.argv[3:])):
        sys.exit(__doc__)
    main(*sys.argv[1:5])
