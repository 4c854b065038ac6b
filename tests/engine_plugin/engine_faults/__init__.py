"""Faults that are planted inside a real vLLM, since no proxy can imitate a wrong cache block, position or draw.

A fault takes `wrap`, and imports vLLM only when it is called. `@wrap(Owner, "name")` puts the function below it in the
place of that attribute, and passes it the original first. It holds in the API process and in the engine's.
"""

import importlib
import pkgutil

PLANTED = []
"""Each fault, with the clause that must catch it and the other arguments of `breaks`."""


def plants(clause, **details):
    def register(fault):
        PLANTED.append((fault, clause, details))
        return fault

    return register


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
