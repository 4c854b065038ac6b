"""The faults of `engine_plugin/`. They need no proxy, so theirs changes nothing."""

from engine_plugin.engine_faults import PLANTED

from faults.registry import breaks

for _fault, _clause, _details in PLANTED:
    breaks(_clause, in_engine=_fault.__name__, **_details)(lambda call: None)
