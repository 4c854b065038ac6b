"""What runs the clauses. `plugin.py` ties it to pytest."""
