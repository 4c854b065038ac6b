"""`errors.`: bad requests, and whether the server refuses and survives them."""

from vllm_conformance.families.errors import symptoms as symptoms
