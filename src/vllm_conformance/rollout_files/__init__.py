"""Reads the rollouts that trainers save, into one form. It runs no code from a file."""
