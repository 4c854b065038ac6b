"""The clauses that only an audit has, in the order in which they see a batch."""

from vllm_conformance.auditing.draws.inspector import Draws
from vllm_conformance.auditing.groups import Groups
from vllm_conformance.auditing.inspection import Inspector
from vllm_conformance.auditing.logprobs import EngineLogprobs, TrainerLogprobs
from vllm_conformance.auditing.routing import SavedRouting

INSPECTORS: tuple[type[Inspector], ...] = (
    EngineLogprobs,
    TrainerLogprobs,
    Draws,
    Groups,
    SavedRouting,
)
