"""Whether every part of a derived checkpoint or adapter shows when it alone is left stale, or unapplied.

usage: python benchmarks/stale_parts.py MODEL weights|adapter [EVERY]     EVERY=5 tries every fifth part

transformers in bfloat16, with a GPU's noise on its logits, plays the server. It is compared with transformers in
float32 on one logprob for each sampled token. A gap is the mean difference, and a share above 1 is a failure by the
product's own rules. Unlike a run, this does not replay an MoE's routing, so its limits are wider there.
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
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.derived import derive_adapter, derive_checkpoint
from vllm_conformance.servers.model_facts import model_location

SEQUENCES, PROMPT, OUTPUT = 8, 16, 48
GPU_NOISE = 0.04


@dataclass(frozen=True, order=True)
class Outcome:
    share: float
    gap: float
    part: str


class Trial:
    """Sequences that the reference has sampled, and the limits that a healthy server earns on them."""

    def __init__(self, reference: Any, healthy: Any) -> None:
        torch.manual_seed(0)
        config = reference.config.get_text_config()
        prompts = torch.randint(config.vocab_size // 8, config.vocab_size // 2, (SEQUENCES, PROMPT))
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None}
        self.tokens = reference.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=OUTPUT, **sampling
        )
        self._expected = self._logprobs(reference, 0.0)
        self.rounding = float(np.abs(self._logprobs(healthy, 0.0) - self._expected).mean())
        moe = any(each.dim() == 3 for each in reference.parameters())
        explained = np.abs(self._logprobs(healthy, GPU_NOISE) - self._expected).ravel()
        self.limits = Tolerance.for_reference(GPU_NOISE, "float32", moe, {}).fitted(explained)

    def judge(self, server: Any, part: str) -> Outcome:
        sizes = np.nan_to_num(np.abs(self._logprobs(server, GPU_NOISE) - self._expected), nan=1e4)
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

    @torch.no_grad()
    def _logprobs(self, model: Any, noise: float) -> Any:
        logits = model(self.tokens[:, :-1], use_cache=False).logits[:, PROMPT - 1 :].float()
        logits += noise * torch.randn_like(logits)
        return logits.log_softmax(-1).gather(-1, self.tokens[:, PROMPT:, None])[..., 0].double().numpy()


def load(folder: Path, dtype: torch.dtype) -> Any:
    takes_images = (
        type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    loader = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=dtype).eval()


def parts(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The language model's tensors, with the experts that transformers has stacked taken apart again."""
    for name, parameter in model.named_parameters():
        if "vision" in name or "connector" in name:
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
    found = [(name, each.data) for name, each in server.named_parameters() if re.search("lora_(embedding_)?B", name)]
    return trial.each_replaced(server, {name: [(own, torch.zeros_like(own))] for name, own in found[::every]})


def tokens_to_reach_every_expert(model: Any, tokens: Tensor) -> int | None:
    with torch.no_grad():
        scores = torch.stack(model(tokens, output_router_logits=True).router_logits)
    chosen = torch.zeros_like(scores).scatter(-1, scores.topk(model.config.num_experts_per_tok).indices, 1)
    reached = chosen.cumsum(1).amin((0, 2)) > 0
    return int(reached.int().argmax()) + 1 if reached.any() else None


def show(title: str, outcomes: list[Outcome]) -> None:
    caught, median = sum(each.share > 1 for each in outcomes), np.median([each.gap for each in outcomes])
    print(f"{title}: {caught} of {len(outcomes)} show, with a median gap of {median:.2f}", flush=True)
    for each in outcomes[:4]:
        print(f"    gap {each.gap:.3f}, share {each.share:.1f}: {each.part}", flush=True)


def begin(title: str, reference: Any, server: Any) -> Trial:
    trial = Trial(reference, server)
    healthy = trial.judge(server, "")
    print(
        f"{title}: rounding gap {trial.rounding:.3f}, with noise {healthy.gap:.3f} (share {healthy.share:.1f}); "
        f"limits: mean {trial.limits.mean:.3f}, sequence {trial.limits.sequence:.3f}, token {trial.limits.token:.2f}"
    )
    return trial


def measure_weights(model: Path, scratch: Path, every: int) -> None:
    folders = {"the original": model, "seed 1": scratch / "1", "seed 2": scratch / "2"}
    for seed in (1, 2):
        derive_checkpoint(model, scratch / str(seed), seed)
    for new, olds in {"the original": ["seed 1"], "seed 1": ["the original", "seed 2"]}.items():
        reference, server = load(folders[new], torch.float32), load(folders[new], torch.bfloat16)
        trial = begin(new, reference, server)
        print(f"  in float16: gap {trial.judge(load(folders[new], torch.float16), '').gap:.3f}")
        if hasattr(reference.config, "num_experts_per_tok"):
            print(f"  tokens to reach every expert: {tokens_to_reach_every_expert(reference, trial.tokens)}")
        for name in olds:
            old = load(folders[name], torch.bfloat16)
            print(f"  all of {name}: gap {trial.judge(old, '').gap:.2f}")
            show(f"  one part from {name}", stale(trial, server, old, every))


def measure_adapter(model: Path, scratch: Path, every: int) -> None:
    for seed in (1, 2):
        derive_adapter(model, scratch / str(seed), seed)
    reference, server = load(model, torch.float32), load(model, torch.bfloat16)
    begin("the base", reference, server)
    with adapted(reference, scratch / "1"), adapted(server, scratch / "1"):
        trial = begin("seed 1", reference, server)
        show("  one module unapplied", unapplied(trial, server, every))
    print(f"  the base: gap {trial.judge(server, '').gap:.2f}")
    with adapted(server, scratch / "2"):
        print(f"  seed 2: gap {trial.judge(server, '').gap:.2f}")
    with adapted(server := load(model, torch.float16), scratch / "1"):
        print(f"  in float16: gap {trial.judge(server, '').gap:.3f}")


def main(name: str, kind: str, every: str = "1") -> None:
    transformers.logging.disable_progress_bar()
    entry, patterns = resolve_model(name), ["*.json", "*.safetensors"]
    folder = (
        snapshot_download(entry.source, revision=entry.revision, allow_patterns=patterns)
        if entry.on_hub
        else model_location(entry)
    )
    with tempfile.TemporaryDirectory() as scratch:
        (measure_weights if kind == "weights" else measure_adapter)(Path(folder), Path(scratch), int(every))


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4) or sys.argv[2] not in ("weights", "adapter"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
