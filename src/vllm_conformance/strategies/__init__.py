"""Hypothesis strategies. Each takes its sizes from the `Target`, and its simplest example is a useful case."""
