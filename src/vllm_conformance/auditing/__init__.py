"""`audit`: judges a trainer's saved rollouts, with the reply rules and the reference of a live run."""
