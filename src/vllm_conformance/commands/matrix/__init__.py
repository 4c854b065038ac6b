"""Releases, models and variants, each with each: on this machine's GPUs, or on a Ray cluster."""
