"""Makes `pytest suites --url URL` a conformance run."""

pytest_plugins = ["vllm_conformance.plugin"]
