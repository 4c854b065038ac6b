"""Seeded faults: each is named for its flaw, and edits the requests or replies of a real vLLM."""

from faults import contract, numbers, routing, state
from faults.registry import KINDS, SEEDED

__all__ = ["KINDS", "SEEDED", "contract", "numbers", "routing", "state"]
