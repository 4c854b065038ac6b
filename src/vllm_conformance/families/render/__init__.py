"""`render.`: conversations, with pictures too, and the ids that each route makes of them."""

from vllm_conformance.families.render import symptoms as symptoms
