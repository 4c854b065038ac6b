"""Asks a real vLLM for batches of rollouts, as a trainer would."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from corpus.batches import BRIEF
from corpus.checkpoints import checkpoint
from vllm_conformance.wire.request import PATHS

_PROSE = Path(__file__).parents[2] / "docs" / "judging.md"
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
_TOOL_LENGTH = 9
_AT_ONCE, _SEEDED_AT_ONCE = 48, 8
"""A seeded request whose prefill is cut into chunks kills an engine on a CPU."""
_EOS_BIAS = 6.0
_THINGS = ["fruit", "planet", "river", "metal", "bird", "language", "tree", "sport"]


class Collector:
    """The server must be in dev mode, with `engine_plugin/` on its path and our transfer engine."""

    def __init__(self, url, model):
        self._client = httpx.Client(base_url=url, timeout=1800, trust_env=False)
        self._model, self._weights = model, None
        self._tokenizer = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
        self._prose = self._tokenizer.encode(_PROSE.read_text(encoding="utf-8")).ids

    def collect(self, name, batch, count, length):
        count, length, chance = batch.count or count, batch.length or length, random.Random(name)
        params = _NEUTRAL | batch.params | {"max_tokens": length // len(batch.turns)}
        if batch.tasks == BRIEF and self._model.startswith("mini-"):  # Random weights have no reason to stop.
            params["logit_bias"] = {str(self._tokenizer.token_to_id("<|im_end|>")): _EOS_BIAS}
        prompts = [self._prompt(batch, chance) for _ in range(count // batch.group)]
        lines = [
            {"id": f"{name}-{nth}", "prompt_token_ids": prompts[nth // batch.group], "token_ids": [], "logprobs": []}
            | {"finish_reason": "length", "sampling_params": params}
            | ({"loss_mask": []} if batch.tools else {})
            for nth in range(count)
        ]
        self._set_conditions(noise=str(batch.noise), fault=batch.fault or "")
        for turn, weights in enumerate(batch.turns):
            self._load(weights)
            going = [line for line in lines if batch.tools or line["finish_reason"] == "length"]
            for line in going if turn and batch.tools else ():
                _extend(line, self._text(_TOOL_LENGTH, chance), [0.0] * _TOOL_LENGTH, trained=False)
            with ThreadPoolExecutor(_SEEDED_AT_ONCE if "seed" in params else _AT_ONCE) as threads:
                list(threads.map(self._generate, going))
        self._set_conditions()
        self._load(None)
        for line in lines:
            line["sampling_params"] = params | {"max_tokens": params["max_tokens"] * len(batch.turns)}
            if batch.tools:  # Each turn had a limit of its own.
                del line["sampling_params"]["max_tokens"]
            if batch.trainer_temperature:
                line["trainer_logprobs"] = self._trainer_logprobs(line, batch.trainer_temperature)
        return lines

    def _prompt(self, batch, chance):
        if not batch.tasks:
            return self._text(batch.prompt_length, chance)
        task = chance.choice(batch.tasks).format(chance.choice(_THINGS))
        return self._tokenizer.encode(f"<|im_start|>user\n{task}<|im_end|>\n<|im_start|>assistant\n").ids

    def _text(self, length, chance):
        start = chance.randrange(len(self._prose) - length)
        return self._prose[start : start + length]

    def _generate(self, line):
        context, params = line["prompt_token_ids"] + line["token_ids"], line["sampling_params"] | {"logprobs": 0}
        (choice,) = self._post(PATHS["generate"], token_ids=context, sampling_params=params).json()["choices"]
        _extend(line, choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]], trained=True)
        line["finish_reason"] = choice["finish_reason"]
        if choice.get("routed_experts"):  # The last turn's covers the whole context.
            line["routed_experts"] = choice["routed_experts"]

    def _load(self, weights):
        """By a transfer, since `reload_weights` spoils an MoE's experts on a CPU."""
        if weights != self._weights:
            whole = {"folder": str(checkpoint(self._model, weights)), "part": 0, "parts": 1}
            self._post("/pause")
            self._post("/init_weight_transfer_engine", init_info={})
            self._post("/start_weight_update")
            self._post("/update_weights", update_info=whole)
            self._post("/finish_weight_update")
            self._post("/resume")
            self._post("/reset_prefix_cache")
            self._weights = weights

    def _set_conditions(self, **conditions):
        self._post("/collective_rpc", method="set_conditions", kwargs=conditions)
        self._post("/reset_prefix_cache")  # A fault's blocks must not outlast it.

    def _post(self, path, **body):
        return self._client.post(path, json=body).raise_for_status()

    @cached_property
    def _trainer(self):
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(checkpoint(self._model), dtype=torch.bfloat16)
        return model.requires_grad_(False)

    def _trainer_logprobs(self, line, temperature):
        import torch

        from vllm_conformance.reference.rounding import _Float32Kernels

        output = line["token_ids"]
        with _Float32Kernels():  # They round as bfloat16 ones do, and some CPUs have none of those.
            logits = self._trainer(torch.tensor([line["prompt_token_ids"] + output[:-1]])).logits[0, -len(output) :]
        return (logits.float() / temperature).log_softmax(1)[range(len(output)), output].tolist()


def _extend(line, tokens, logprobs, trained):
    line["token_ids"] += tokens
    line["logprobs"] += logprobs
    if "loss_mask" in line:
        line["loss_mask"] += [int(trained)] * len(tokens)
