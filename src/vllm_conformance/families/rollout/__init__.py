"""`rollout.`: requests of a trainer's size. Length, group and crowd are stretched one at a time.

Decoding and re-scoring share the position encoding and the attention window, so only the reference sees a fault in
those. It is the finer check elsewhere too: on a noisy miniature, one wrong KV block of 64 passes re-scoring.
"""
