# For a self-hosted runner with the label `gpu`. docs/nightly.md says what to set.
name: vLLM conformance

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      job:
        type: choice
        options: [nightly, rl-loop, pre-upgrade, sign-off]
        required: true
      vllm:
        description: The release to check, or to upgrade to
        default: 0.35.0
      current:
        description: For pre-upgrade, the release that you run now
        default: 0.32.0

permissions:
  contents: read

concurrency: vllm-conformance-gpu

env:
  VLLM: ${{ inputs.vllm || vars.CONFORMANCE_VLLM || '0.35.0' }}
  CURRENT: ${{ inputs.current }}
  MODEL: ${{ vars.CONFORMANCE_MODEL || 'qwen3-0.6b' }}
  RL_VARIANTS: ${{ vars.CONFORMANCE_RL_VARIANTS || 'weights lora tools sampling-mask trace-replay' }}
  CLIENT: ${{ vars.CONFORMANCE_CLIENT }}
  WAIVERS: ${{ vars.CONFORMANCE_WAIVERS || 'waivers.yaml' }}
  CONFORMANCE_HISTORY: ${{ vars.CONFORMANCE_HISTORY }}
  HF_TOKEN: ${{ secrets.HF_TOKEN }}

jobs:
  nightly:
    if: github.event_name == 'schedule' || inputs.job == 'nightly'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/conformance
        with:
          # `exec` lets the runner's signals reach the suite, which then stops its servers.
          run: >-
            exec vllm-conformance matrix --vllm "$VLLM" --model "$MODEL" --variant default --variant processed
            ${CLIENT:+--client "$CLIENT"} --profile nightly --budget 30 --out runs/ci
          nights: ${{ vars.CONFORMANCE_NIGHTS || 365 }}

  rl-loop:
    if: github.event_name == 'schedule' || inputs.job == 'rl-loop'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/conformance
        with:
          run: >-
            read -ra variants <<< "$RL_VARIANTS";
            exec vllm-conformance matrix --vllm "$VLLM" --model "$MODEL" "${variants[@]/#/--variant=}"
            ${CLIENT:+--client "$CLIENT"} --profile nightly --budget 15 --out runs/ci
          nights: ${{ vars.CONFORMANCE_NIGHTS || 365 }}

  pre-upgrade:
    if: inputs.job == 'pre-upgrade'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/conformance
        with:
          run: >-
            exec vllm-conformance upgrade --from "$CURRENT" --to "$VLLM" --model "$MODEL"
            ${CLIENT:+--client "$CLIENT"} --out runs/ci

  sign-off:
    if: inputs.job == 'sign-off'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/actions/conformance
        with:
          run: >-
            exec vllm-conformance run --vllm "$VLLM" --model "$MODEL"
            ${CLIENT:+--client "$CLIENT"} --strict --waivers "$WAIVERS" --out runs/ci
