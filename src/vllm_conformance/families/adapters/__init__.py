"""`adapters.`: LoRA adapters, loaded by the run or served already."""

from vllm_conformance.families.adapters import symptoms as symptoms
