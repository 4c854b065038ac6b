"""HTTP, recording and dialects: each release's shape becomes one typed `Completion`."""
