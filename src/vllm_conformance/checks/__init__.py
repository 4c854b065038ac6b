"""Reasoning that several families share: what was due, what a filter permits, whether two answers agree."""
