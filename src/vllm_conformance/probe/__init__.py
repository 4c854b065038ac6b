"""Learns the `Target` from the wire before any clause runs. It judges nothing: a wrong reply is left to the clauses."""
