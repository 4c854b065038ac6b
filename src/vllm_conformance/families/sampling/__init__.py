"""`sampling.`: contests for the penalties and the bias, and draws for the rest."""

from vllm_conformance.families.sampling import masks as masks
from vllm_conformance.families.sampling import symptoms as symptoms
