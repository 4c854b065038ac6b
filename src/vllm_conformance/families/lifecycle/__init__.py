"""`lifecycle.`: interrupts running requests, or drops what the server holds."""

from vllm_conformance.families.lifecycle import interruptions as interruptions
from vllm_conformance.families.lifecycle import reload as reload
