"""`weights.`: gives the server new weights, as a trainer does after every step."""

from vllm_conformance.families.weights import symptoms as symptoms
