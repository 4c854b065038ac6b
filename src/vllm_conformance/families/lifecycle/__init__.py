"""`lifecycle.`: interrupts running requests, or drops what the server holds."""

from vllm_conformance.families.lifecycle import fresh_start as fresh_start
from vllm_conformance.families.lifecycle import interruptions as interruptions
