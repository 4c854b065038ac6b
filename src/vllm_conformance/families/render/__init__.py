"""`render.`: conversations, with pictures too, and the ids that each route makes of them.

Not covered: streamed derender, and tools that vLLM runs itself, which need a tool server. One vLLM either generates or
pools, so /pooling is checked only behind a gateway that serves both, and only by its number of tokens.
"""

from vllm_conformance.families.render import symptoms as symptoms
