"""The commands that are made of runs: upgrade, replay, bisect and matrix."""
