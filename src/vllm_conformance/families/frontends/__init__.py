"""What differs behind the Rust frontend, Dynamo or a router."""

from vllm_conformance.families.frontends import symptoms as symptoms
