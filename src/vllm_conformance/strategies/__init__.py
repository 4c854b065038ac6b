"""Hypothesis strategies that several families share. Each takes its sizes from the `Target`."""
