"""`tools.`: forced tool calls, and outputs under a grammar.

A grammar changes even raw logprobs, since vLLM takes them after its mask. So the reference and the other families'
rules leave these replies out. Calls are checked on chat only, not on derender or /v1/responses.
"""

from vllm_conformance.families.tools import symptoms as symptoms
