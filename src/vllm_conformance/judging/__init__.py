"""From replies to outcomes and a verdict. Nothing here sends a request."""
