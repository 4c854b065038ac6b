"""The reasoning that clauses share: what was due, what a filter permits, whether two answers agree."""
