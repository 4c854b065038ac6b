"""`vllm`, with its engine and worker forked as on a GPU. The CPU platform spawns them, and each imports vLLM again."""

import sys

import vllm.envs
from vllm.entrypoints.cli.main import main

vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
sys.exit(main())
