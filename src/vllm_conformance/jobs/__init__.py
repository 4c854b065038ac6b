"""The commands that are made of runs: upgrade, replay and bisect."""
