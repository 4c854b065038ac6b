"""An independent score for every recorded token, from a teacher-forced transformers forward pass.

A server that is consistently wrong agrees with itself, so only this pass finds it. Every sequence is scored twice: in
float32, which is the truth, and in the server's precision, which shows what rounding does and so sets the limits.

Only `worker.py` and the modules that it alone imports use torch, in a process of their own.
"""
