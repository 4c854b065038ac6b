"""`audit.draws`: which sampler drew the tokens. It needs no logprob, so it works on raw ones too."""
