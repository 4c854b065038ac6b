"""`rollout.`: requests of a trainer's size. Length, group and crowd are stretched one at a time."""
