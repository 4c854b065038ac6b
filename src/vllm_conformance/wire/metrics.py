"""Reads Prometheus text: the evidence that a cache hit, a preemption or a speculation really happened."""

import re

CACHE_HITS = "vllm:prefix_cache_hits_total"
PREEMPTIONS = "vllm:num_preemptions_total"
DRAFT_TOKENS = "vllm:spec_decode_num_draft_tokens_total"
CACHE_QUERIES = "vllm:prefix_cache_queries_total"
PROMPT_TOKENS = "vllm:prompt_tokens_total"
RUNNING = "vllm:num_requests_running"
WAITING = "vllm:num_requests_waiting"
ADAPTERS = "vllm:lora_requests_info"
GENERATED_TOKENS = "vllm:generation_tokens_total"


def counter(metrics: str, name: str) -> float | None:
    """Summed over the server's engines; `None` if it is not shown."""
    values = re.findall(rf"^{name}(?:\{{.*\}})? (\d+(?:\.\d+)?(?:e\+?\d+)?)$", metrics, re.MULTILINE)
    return sum(map(float, values)) if values else None


def rise(before: str, after: str, name: str) -> float:
    return (counter(after, name) or 0.0) - (counter(before, name) or 0.0)


def cache_config(metrics: str) -> dict[str, str]:
    line = re.search(r"^vllm:cache_config_info\{(.*)\}", metrics, re.MULTILINE)
    return dict(re.findall(r'(\w+)="([^"]*)"', line[1])) if line else {}
