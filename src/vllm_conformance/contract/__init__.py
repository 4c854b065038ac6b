"""The words of the contract: clauses, expectations, and what is known about the server under test."""
