"""Many runs as one story: what is broken and since when, what is new, and what comes and goes."""
