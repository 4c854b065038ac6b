"""Names the cause of a gap between served logprobs and the reference's, by testing explanations against the numbers."""
