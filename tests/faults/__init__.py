"""Seeded faults: each is named for its flaw, and edits the requests or replies of a real vLLM."""

import importlib
import pkgutil

from faults.registry import KINDS, SEEDED

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["KINDS", "SEEDED"]
