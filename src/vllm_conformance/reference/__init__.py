"""An independent score for every recorded token, from a teacher-forced transformers forward pass.

Only `worker.py` and the modules that it alone imports use torch, in a process of their own.
"""
