"""Runs vLLM's GPU kernel for top-k and top-p in Triton's interpreter. It needs a vLLM's Python and a scratch folder.

It reads rows as JSON, each a map from token id to logit, and prints the ids that `top_k: 50, top_p: 0.3` keep of each.
"""

import json
import os
import sys
from pathlib import Path
from runpy import run_path

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language
import vllm.triton_utils

vllm.triton_utils.triton, vllm.triton_utils.tl = triton, triton.language  # A CPU build has placeholders there.
source = (Path(vllm.__file__).with_name("v1") / "sample/ops/topk_topp_triton.py").read_text()
# The interpreter's loop counter is a Python int, which has no `to` and needs none.
Path("kernel.py").write_text(source.replace("row_id.to(tl.int64)", "row_id"))
ops = run_path("kernel.py")
VOCABULARY, BLOCK = 1024, 256

kept = []
for row in json.loads(sys.argv[1]):
    logits = torch.full((1, VOCABULARY), -torch.inf)
    logits[0, list(map(int, row))] = torch.tensor(list(row.values()))
    tables = (torch.tensor(ops[name]) for name in ("_PERCENTILE_TO_STD_TABLE", "_NORMAL_CDF_TO_SIGMA_TABLE"))
    ops["_topk_topp_kernel"][(1,)](
        *(logits, VOCABULARY, torch.empty_like(logits), *tables),
        K=torch.tensor([50], dtype=torch.int32),
        P=torch.tensor([0.3]),
        BATCH_SIZE=1,
        VOCAB_SIZE=VOCABULARY,
        BLOCK_SIZE=BLOCK,
        BLOCK_SIZE_TRUNC=BLOCK // 2,
        MASK_VALUE=-torch.inf,
        TOPK_ENABLED=True,
        TOPP_ENABLED=True,
        SPLIT_COVERS_PONLY=False,
    )
    kept.append(logits[0].isfinite().nonzero().flatten().tolist())
print(json.dumps(kept))
