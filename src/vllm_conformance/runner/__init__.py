"""A live run under pytest: its phases, workers and scenarios."""
