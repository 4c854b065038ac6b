"""What follows from stored runs: their clients, their waivers, and what changed between two."""
