"""One fault gives one finding, also in rollouts of unequal lengths; and a model with flat logits raises no alarm."""

import numpy as np
import pytest
from audits import audit_of
from corpus import edits
from corpus.checkpoints import checkpoint
from corpus.store import recorded


def findings(lines, *models, **options):
    return [(each.cause, set(each.rollouts)) for each in audit_of(lines, *models, **options).findings]


def ids(lines):
    return {line["id"] for line in lines}


def cut(line, length):
    return edits.without("finish_reason")(line) | {key: line[key][:length] for key in ("token_ids", "logprobs")}


def whole(batch):
    return [line for line in recorded("mini-qwen3", batch) if len(line["token_ids"]) == 48]


@pytest.mark.parametrize("is_padded", [False, True])
def test_logprobs_that_moved_on_to_rollouts_of_other_lengths(is_padded):
    lines = [cut(line, length) for line, length in zip(whole("plain"), (20, 3, 20, 20, 9, 30), strict=False)]
    moved = [line["logprobs"] for line in (*lines[1:], lines[0])]
    for line, logprobs in zip(lines, moved, strict=True):
        line["logprobs"] = (logprobs + [0.0] * 30)[: len(line["token_ids"])] if is_padded else logprobs

    assert findings(lines) == [("shifted", ids(lines))]


def test_a_lost_first_logprob_is_a_shift_and_a_lost_last_one_is_not():
    first, *others = whole("plain")[:3]

    assert findings([first | {"logprobs": first["logprobs"][1:]}, *others]) == [("shifted", {first["id"]})]
    assert findings([first | {"logprobs": first["logprobs"][:-1]}, *others]) == [(None, {first["id"]})]


@pytest.mark.parametrize("lengths", [(48, 48, 48), (12, 12, 12)])
def test_a_gap_that_begins_inside_the_longer_prompts(lengths):
    lines, draws = whole("plain")[:6], np.random.default_rng(0)
    lines[:3] = map(cut, lines[:3], lengths)
    for line in lines[3:]:
        line["prompt_token_ids"] += line["token_ids"][:24]
        line.update(cut(line | {key: line[key][24:] for key in ("token_ids", "logprobs")}, 24))
    late = [line for line in lines if len(line["prompt_token_ids"]) + len(line["token_ids"]) > 36]
    for line in late:
        is_late = len(line["prompt_token_ids"]) + np.arange(len(line["logprobs"])) >= 36
        line["logprobs"] = (line["logprobs"] + is_late * draws.normal(size=len(is_late))).clip(max=-0.01)

    assert findings(lines) == [("late-positions", ids(late))]


def test_no_filter_is_fitted_to_a_few_short_rollouts_of_other_weights():
    lines = [cut(line, 8) for line in recorded("mini-qwen3", "groups")]

    assert findings(lines, checkpoint("mini-qwen3", "steps")) == [("other-weights", ids(lines))]


def test_outputs_that_all_end_early_are_not_excused_by_an_odd_context_length():
    lines = [cut(line, 9) | {"finish_reason": "length"} for line in whole("plain")[:2]]

    assert findings(lines) == [("finish-reason", ids(lines))]


def test_noise_that_picks_the_best_of_flat_logits_is_no_fault(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(checkpoint("mini-qwen3"), initializer_range=0.02)
    (model := transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(checkpoint("mini-qwen3")).save_pretrained(tmp_path)
    prompts = torch.randint(10, 1000, (250, 2))
    with torch.no_grad():
        logits = model(prompts, logits_to_keep=1).logits[:, 0]
    logprobs, tokens = (logits + 0.04 * torch.randn_like(logits)).log_softmax(1).max(1, keepdim=True)
    columns = {"prompt_token_ids": prompts.tolist(), "token_ids": tokens.tolist(), "logprobs": logprobs.tolist()}
    lines = [dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True)]

    assert findings(lines, tmp_path, sampling={"temperature": 0}) == []
