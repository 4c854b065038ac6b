"""`vllm` with model runner V2, which sampling masks, teacher scoring and trace replay need.

Before 0.34 a CPU has that runner only with triton-cpu, which PyPI lacks. So the kernels that a GPU would run go through
Triton's interpreter, at about ten steps a second. Top-k and top-p alone take vLLM's PyTorch code, which is faster.
"""

import os
import runpy
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

if int(version("vllm").split(".")[1]) < 34:
    os.environ |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    from triton.backends import backends

    with patch.dict(backends, cpu=SimpleNamespace(driver=object())):  # vLLM looks for one as it is imported.
        import vllm.triton_utils  # noqa: F401
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False

runpy.run_path(str(Path(__file__).with_name("forking_vllm.py")))
