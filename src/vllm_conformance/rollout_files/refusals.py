"""What to do instead, for the files of trainers that an audit cannot read."""

import re
from typing import Any

RECIPES = (
    "For verl's gen_batch.dp or tq_batch.pt, or SkyRL's .pkl, run the recipe in examples/export/ "
    "in the trainer's own environment, and audit the JSONL that it writes"
)
_PACKED = "it is compressed. Unpack it, or pipe it in: {} -dc FILE | vllm-conformance audit /dev/stdin"
_FIRST_BYTES = {
    rb"\x80[\x02-\x05]": f"it is a pickle, and loading one can run code, which an audit never does. {RECIPES}",
    rb"PAR1": (
        "it is a Parquet file. TRL's completions have no token ids, and TRL has no switch that saves them: "
        "write prompt_ids, completion_ids and sampling_per_token_logps as JSONL, under the keys prompt_token_ids, "
        "token_ids and logprobs (see docs/formats.md)"
    ),
    rb"\x1f\x8b": _PACKED.format("gzip"),
    rb"\x28\xb5\x2f\xfd": _PACKED.format("zstd"),
}
_TEXT_ONLY = {
    ("input", "output"): (
        "it has text and no token ids, as in verl's rollout_data_dir. Set skip.rollout.enable=True "
        "(skip.rollout_tq.enable with TransferQueue), and export that dump with examples/export/from_verl.py"
    ),
    ("input_prompt", "output_response"): (
        "it has text and no token ids, as in SkyRL's evaluations. "
        "Set trainer.dump_data_batch=true, and export that dump with examples/export/from_skyrl.py"
    ),
}
_NO_IDS = "it has no token ids. Ask vLLM for them with return_token_ids, and save prompt_token_ids and token_ids"


def for_first_bytes(head: bytes) -> str | None:
    return next((cause for start, cause in _FIRST_BYTES.items() if re.match(start, head)), None)


def for_text_only(record: dict[str, Any]) -> str:
    return next((cause for keys, cause in _TEXT_ONLY.items() if record.keys() >= {*keys}), _NO_IDS)


def for_no_logprobs(trainer: str | None) -> str:
    if trainer in ("vime", "slime"):
        return "it has no logprobs. The generate function must fill sample.rollout_log_probs"
    return "it has no logprobs. Ask vLLM for them with logprobs=0 in the sampling parameters"
