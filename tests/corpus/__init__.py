"""Rollouts from a real vLLM, and causes planted in them. `benchmarks/audit_causes.py` and the tests share them."""
