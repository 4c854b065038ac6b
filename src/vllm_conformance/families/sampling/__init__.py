"""`sampling.`: contests for the penalties and the bias, and draws for the rest."""
