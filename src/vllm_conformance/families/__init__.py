"""What each file in `suites/` has to itself: its cases, its own checks, and the symptoms of its known faults.

One family's clause can meet another's known fault, so importing any of them registers every symptom.
"""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
