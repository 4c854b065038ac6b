"""However the reference cuts, batches and shares its passes, it gives what one plain pass of transformers gives."""

import base64
import copy
import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from vllm_conformance.reference.jobs import LADDERS, Job
from vllm_conformance.servers.room import GIB
from vllm_conformance.wire.request import NEUTRAL

VOCABULARY, CHUNK = 300, 24
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.25}
WINDOWED = {"sliding_window": 30, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4}
ARCHITECTURES = {
    "plain": ("qwen3", {}),
    "sliding window": ("qwen3", WINDOWED | {"use_sliding_window": True}),
    "eager, capped": ("gemma2", WINDOWED | {"final_logit_softcapping": 3.0, "attn_implementation": "eager"}),
    "dynamic NTK": ("qwen3", {"max_position_embeddings": 40, "rope_parameters": DYNAMIC}),
    "LongRoPE": ("qwen3", {"rope_parameters": LONG_ROPE | {"factor": 4.0, "original_max_position_embeddings": 40}}),
    "experts": ("qwen3_moe", EXPERTS),
    "recurrent": ("qwen3_next", EXPERTS | LINEAR | {"shared_expert_intermediate_size": 16}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    import torch

    torch.set_num_threads(1)
    monkeypatch.setattr("vllm_conformance.reference.chunks.CHUNK_TOKENS", CHUNK)
    monkeypatch.setattr("vllm_conformance.reference.chunks.BATCH_TOKENS", 2 * CHUNK)
    monkeypatch.setattr("vllm_conformance.reference.reading.LOGIT_ROWS", 17)


def model_of(name="plain"):
    import torch
    import transformers

    torch.manual_seed(0)
    model_type, options = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | copy.deepcopy(options))
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def tokens(count, seed=0, among=VOCABULARY):
    return np.random.default_rng(seed).integers(among, size=count).tolist()


def bare_logits(model, sequence):
    """Of a copy, since a dynamic RoPE remembers."""
    import torch

    return copy.deepcopy(model)(torch.tensor([sequence]), use_cache=False).logits[0].double()


def job_of(model, prompt, output, **fields):
    """It asks for each token and for token 0, and its server is a plain pass."""
    logprobs = bare_logits(model, prompt + output[:-1]).log_softmax(1)[len(prompt) - 1 :]
    ids = [[token, 0] for token in output]
    served = [row[wanted].tolist() for row, wanted in zip(logprobs, ids, strict=True)]
    return Job(prompt + output[:-1], len(prompt) - 1, ids, served, **fields)


def score(model, jobs, precision="float32"):
    from vllm_conformance.reference.passes import score_jobs

    return score_jobs(model, jobs, precision)


def passes_of(model):
    """Takes the shape of each input from now on."""
    shapes = []
    model.base_model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def assert_close(found, expected, within=2e-4):
    np.testing.assert_allclose(list(found), list(expected), atol=within)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_chunks_give_what_one_pass_gives(architecture):
    model, prompt = model_of(architecture), tokens(60)
    pairs = [(prompt, tokens(50, seed)) for seed in (1, 2)]  # a group, which shares its prompt
    pairs += [(prompt[:55] + tokens(9, 3), tokens(9, 4)), (prompt[:1], prompt[1:]), (prompt[:20], prompt[20:30])]
    pairs += [(tokens(length, length), tokens(3)) for length in (9, 10, 11)]  # a padded batch
    jobs = [job_of(model, *pair) for pair in pairs]
    shapes = passes_of(model)

    for job, scores in zip(jobs, score(model, jobs), strict=True):
        assert_close(scores.values, job.served)
    assert max(length for _, length in shapes) == CHUNK


def test_the_gpus_way_to_attend_gives_the_same(monkeypatch):
    from vllm_conformance.reference import attention

    model = model_of()
    job = job_of(model, tokens(5), tokens(70, 1))
    monkeypatch.setattr(attention, "in_two_parts", attention.with_causal_bias)
    assert_close(score(model, [job])[0].values, job.served)


def test_a_model_under_a_device_maps_hooks_is_chunked_too():
    from accelerate import cpu_offload

    model = model_of()
    job = job_of(model, tokens(5), tokens(70, 1))
    assert_close(score(cpu_offload(model, "cpu"), [job])[0].values, job.served)


def test_a_model_that_forgets_its_cache_takes_whole_passes():
    model = model_of()
    job = job_of(model, tokens(5), tokens(70, 1))
    model.base_model.register_forward_pre_hook(
        lambda _, given, named: (given, {"input_ids": named["input_ids"], "use_cache": True}), with_kwargs=True
    )
    assert_close(score(model, [job])[0].values, job.served)


def test_a_group_computes_its_prompt_once():
    model, prompt = model_of(), tokens(200)
    jobs = [job_of(model, prompt, tokens(10, seed)) for seed in range(1, 9)]
    shapes = passes_of(model)
    score(model, jobs)
    assert sum(count * length for count, length in shapes) < 2 * len(prompt)


def test_the_second_pass_is_a_model_loaded_in_bfloat16(tmp_path):
    import torch

    model = model_of()
    model.save_pretrained(tmp_path)
    lowered = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16).requires_grad_(False)
    prompt, output = tokens(900), tokens(100, 1)  # bfloat16 itself cannot count beyond 256
    exact, rounded = (np.array(job_of(each, prompt, output).served) for each in (model, lowered))

    (scores,) = score(model, [job_of(model, prompt, output)], "bfloat16")
    assert 0.7 < np.abs(list(scores.rounded) - exact).mean() / np.abs(rounded - exact).mean() < 1.3


def test_the_second_pass_keeps_in_float32_what_transformers_does(tmp_path):
    import torch
    import transformers

    from vllm_conformance.reference.rounding import in_precision

    def exact(model):
        return {name for name, each in model.named_parameters() if each.dtype == torch.float32}

    config = transformers.AutoConfig.for_model("ernie4_5_moe", **SIZES, moe_intermediate_size=16, moe_num_experts=8)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    with in_precision(model, "bfloat16"):
        assert exact(model) == exact(type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)) != set()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_cpu_without_16_bit_kernels_rounds_as_far(monkeypatch, precision):
    import torch
    import transformers

    from vllm_conformance.reference import rounding

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3", **SIZES, attention_bias=True)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.randint(VOCABULARY, (8, 50))
    exact, distances = model(tokens).logits, []
    for fast in (True, False):
        monkeypatch.setattr(rounding, "_has_fast_kernels", lambda *_, fast=fast: fast)
        with rounding.in_precision(model, precision):
            logits = model(tokens).logits
        assert logits.dtype == getattr(torch, precision)
        distances.append((logits - exact).abs().mean().item())
    assert distances[1] == pytest.approx(distances[0], rel=0.05)


def test_the_cache_must_fit_the_gpu_that_holds_most_of_the_layers(monkeypatch):
    from vllm_conformance.reference import model

    weights = [SimpleNamespace(is_cuda=True, device=gpu, nbytes=size) for gpu, size in enumerate([9, 1])]
    kept = [8 * GIB]  # by torch, from the batch before
    monkeypatch.setattr("torch.cuda.empty_cache", kept.clear)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda gpu: ([10 * GIB, 70 * GIB][gpu] - sum(kept), 80 * GIB))
    monkeypatch.setattr(model, "cache_bytes_per_token", lambda _: 2**20)
    assert model.longest_that_fits(SimpleNamespace(parameters=lambda: weights)) == 10 * 1024


def test_routing_is_replayed_across_chunks(monkeypatch):
    model, file = model_of("experts"), io.BytesIO()
    np.save(file, np.random.default_rng(0).random((74, 2, 4)).argsort()[..., :2])
    job = job_of(model, tokens(5), tokens(70, 1), routing=base64.b64encode(file.getvalue()).decode())
    monkeypatch.setattr("vllm_conformance.reference.passes.measure", lambda *_: ())
    (chunked,) = score(model, [job])
    monkeypatch.setattr("vllm_conformance.reference.chunks.BATCH_TOKENS", 1024)
    (whole,) = score(model, [job])

    assert_close(chunked.replayed, whole.replayed)
    assert chunked.router.unfair_by_row == whole.router.unfair_by_row
    assert np.abs(np.subtract(list(whole.replayed), list(whole.values))).mean() > 0.01


def test_processed_scores_follow_the_sampler_through_a_long_output():
    model, prompt, output = model_of(), tokens(9, among=20), tokens(80, 1, among=30)
    params = NEUTRAL | {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.2}
    params |= {"presence_penalty": -0.4, "logit_bias": {"3": 2.0}, "allowed_token_ids": list(range(40))}
    params |= {"min_tokens": 40, "stop_token_ids": [35]}
    expected = []
    for step, logits in enumerate(bare_logits(model, prompt + output[:-1])[len(prompt) - 1 :, :40]):
        logits[3] += 2.0
        logits[35] -= np.inf if step < 40 else 0
        for token in set(prompt + output[:step]):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
            logits[token] -= 0.2 * output[:step].count(token) - 0.4 * (token in output[:step])
        expected.append((logits / 0.7).log_softmax(0)[[output[step], 0]].tolist())
    job = replace(job_of(model, prompt, output, sampler=params, temperature=0.7), served=expected)

    for scores in score(model, [job, job]):
        assert_close(scores.values, expected)


def test_drawn_tokens_are_placed_in_their_distribution():
    model, prompt, output = model_of(), tokens(5), tokens(60, 1)
    job = Job(prompt + output[:-1], 4, [], [], temperature=0.8, drawn=list(enumerate(output))[::7])
    distributions = (bare_logits(model, job.tokens)[4:] / 0.8).softmax(1).numpy()

    for (place, token), found in zip(job.drawn, score(model, [job])[0].drawn, strict=True):
        own, ranked = distributions[place, token], np.sort(distributions[place])[::-1]
        expected = [(ranked > own).sum() + 1, own, ranked[ranked > own].sum(), own / ranked[0]]
        expected += [ranked[k:].sum() for k in LADDERS["top_k"]]
        expected += [ranked[ranked.cumsum() - ranked >= p].sum() for p in LADDERS["top_p"]]
        expected += [ranked[ranked < p * ranked[0]].sum() for p in LADDERS["min_p"]]
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(("wrong", "measured"), [(slice(1000, 1001), 0), (slice(1000, None), 2)])
def test_long_sequences_are_run_again_only_if_they_would_fail_and_only_two(monkeypatch, wrong, measured):
    monkeypatch.setattr("vllm_conformance.reference.chunks.CHUNK_TOKENS", 512)
    model = model_of()
    jobs = [job_of(model, tokens(1, seed), tokens(1200, seed)) for seed in range(3)]
    for job in jobs:
        job.served[wrong] = np.subtract(job.served[wrong], 3).tolist()
    assert sum(each.wobble is not None for each in score(model, jobs)) == measured
