"""Client contracts: what a consumer sends, reads and assumes, and whether a run bears that out."""
