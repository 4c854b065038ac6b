"""`tools.`: forced tool calls, and outputs under a grammar."""

from vllm_conformance.families.tools import symptoms as symptoms
