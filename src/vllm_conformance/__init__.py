"""Contract tests for live vLLM servers."""
