"""`vllm`, with a forked engine that holds its worker, as on one GPU. The CPU platform spawns both, and each of them
imports vLLM again."""

import gc
import os
import sys

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # The engine keeps its own process, but starts no other.
gc.disable()  # Collecting during the imports takes a third of their time.

import vllm.envs  # noqa: E402
from vllm.entrypoints.cli.main import main  # noqa: E402

vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
gc.freeze()
gc.enable()
sys.exit(main())
