"""The commands that are made of runs, or work on stored ones."""
