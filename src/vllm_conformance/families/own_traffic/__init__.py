"""`rollout.own-traffic`: the user's prompts, sent with the user's settings."""

CLAUSE = "rollout.own-traffic"
