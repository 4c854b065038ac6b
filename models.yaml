# The models that `--model NAME` knows. Any other Hugging Face id or folder works with no entry.
# `--models FILE` adds to this file and overrides it. docs/formats.md describes the keys.
models:
  # The default with a GPU. The three Qwen entries have not yet been run against a live server.
  qwen3-0.6b:
    source: Qwen/Qwen3-0.6B
    revision: c1899de289a04d12100db370d81485cdf75e47ca
    gpus: 1
    cpu: true
    flags: [--reasoning-parser, qwen3]
    requires: [chat, stop_strings]
    variants: &gpu-variants
      processed: &processed
        flags: [--logprobs-mode, processed_logprobs]
      ngram: &ngram
        flags: [--speculative-config, '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}']
        requires: [speculation]
      chunked:
        flags: [--max-num-batched-tokens, "1024"]
        requires: [chunked_prefill]
      preemption:
        flags: [--max-model-len, "4096", --num-gpu-blocks-override, "260"]
        requires: [small_cache]
      tools: &tools
        flags: [--enable-auto-tool-choice, --tool-call-parser, hermes]
        requires: [tool_parser]
      rust: &rust
        frontend: rust
      router: &router
        frontend: router
        requires: [workers]
      render-server: &render-server
        render_server: true
        requires: [render_server]
      tp2: &tp2
        flags: [--tensor-parallel-size, "2"]
      dp2: &dp2
        flags: [--data-parallel-size, "2"]
      lora: &lora
        flags: [--enable-lora, --max-loras, "2"]
        requires: [adapter_loading]
      # As --weights auto. From 0.30 on, the run adds the flags of its own transfer engine.
      weights: &weights
        requires: [checkpoints]
      # These two need 0.28 and 0.29 with model runner V2, which CPU builds have from 0.34 on.
      sampling-mask: &sampling-mask
        flags: [--return-sampling-mask, --logprobs-mode, processed_logprobs]
        requires: [sampling_mask]
        only_by_name: true
      trace-replay: &trace-replay
        flags: [--enable-trace-replay]
        requires: [trace_replay]
        only_by_name: true

  # 61 GB of weights: one 80 GB GPU, or smaller ones with `-- --tensor-parallel-size N`.
  qwen3-30b-a3b:
    source: Qwen/Qwen3-30B-A3B
    revision: ad44e777bcd18fa416d9da3bd8f70d33ebb85d39
    gpus: 1
    flags: [--reasoning-parser, qwen3, --no-enable-return-routed-experts]
    requires: [chat, stop_strings]
    variants: *gpu-variants

  # The same model, served for rollout routing replay (R3).
  qwen3-30b-a3b-r3:
    source: Qwen/Qwen3-30B-A3B
    revision: ad44e777bcd18fa416d9da3bd8f70d33ebb85d39
    gpus: 1
    flags: [--reasoning-parser, qwen3, --enable-return-routed-experts]
    requires: [chat, stop_strings, routed_experts]
    variants: *gpu-variants

  # The default without a GPU.
  smollm2:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    gpus: 0
    flags: [--max-model-len, "1024"]
    requires: [chat]
    # No tp2: its 9 attention heads cannot be halved.
    variants:
      processed: *processed
      ngram: *ngram
      chunked: &cpu-chunked
        flags: [--max-num-batched-tokens, "192", --max-num-seqs, "64"]
        requires: [chunked_prefill]
      preemption: &cpu-preemption
        flags: [--num-gpu-blocks-override, "10"]
        requires: [small_cache]
      tools: *tools
      rust: *rust
      router: *router
      render-server: *render-server
      dp2: *dp2
      lora: *lora
      weights: *weights
      sampling-mask: *sampling-mask
      trace-replay: *trace-replay

  smollm2-rust:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    frontend: rust
    flags: [--max-model-len, "1024"]
    requires: [chat]
    variants:
      processed: *processed

  smollm2-router:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    frontend: router
    flags: [--max-model-len, "1024"]
    requires: [chat, workers]
    variants:
      processed: *processed

  # A trained MoE that a CPU can serve: 24 layers, top 8 of 32 experts.
  granite-moe:
    source: ibm-granite/granite-3.1-1b-a400m-instruct
    revision: 0da7a48b0276d500ce5922fd2b33944091fc6c09
    gpus: 0
    flags: [--max-model-len, "1024"]
    requires: [chat]
    variants:
      processed: *processed
      ngram: *ngram
      chunked: *cpu-chunked
      preemption: *cpu-preemption
      tools: *tools
      rust: *rust
      router: *router
      render-server: *render-server
      tp2: *tp2
      dp2: *dp2
      weights: *weights
      sampling-mask: *sampling-mask
      trace-replay: *trace-replay

  # Takes images.
  smolvlm:
    source: HuggingFaceTB/SmolVLM-256M-Instruct
    revision: d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    gpus: 0
    flags: [--max-model-len, "1024", --mm-processor-kwargs, '{"do_image_splitting": false}']
    requires: [chat, images]

  # Random weights built from a seed: vLLM's Qwen3 code with nothing to download.
  mini-qwen3:
    miniature: {architecture: qwen3, seed: 0}
    gpus: 0
    flags: [--max-model-len, "512", --max-num-batched-tokens, "192", --max-num-seqs, "64", --reasoning-parser, qwen3]
    requires: [chat]
    variants:
      <<: &miniature-variants
        processed: *processed
        ngram: *ngram
        preemption:
          flags: [--num-gpu-blocks-override, "8"]
          requires: [small_cache]
        tools: *tools
        rust: *rust
        router: *router
        render-server: *render-server
        tp2: *tp2
        dp2: *dp2
        weights: *weights
        sampling-mask: *sampling-mask
        trace-replay: *trace-replay
      lora: *lora  # Not for the MoE, whose engine dies with LoRA on a CPU.

  mini-qwen3-moe:
    miniature: {architecture: qwen3-moe, seed: 0}
    gpus: 0
    flags: [--max-model-len, "512", --max-num-batched-tokens, "192", --max-num-seqs, "64", --reasoning-parser, qwen3]
    requires: [chat]
    variants: *miniature-variants

  # For `--profile deep`: a long context, a wide batch, and attention sharp enough that late positions matter.
  mini-qwen3-long:
    miniature: {architecture: qwen3, seed: 0, sharp: true}
    gpus: 0
    flags: [--max-model-len, "8192", --max-num-batched-tokens, "1024", --max-num-seqs, "256", --reasoning-parser, qwen3]
    requires: [chat]
    variants:
      processed: *processed
