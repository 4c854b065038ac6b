"""The trainers' formats. recorded/trainers/README.md says which files their own code wrote."""

import json
import pickle
import runpy
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from audits import in_this_process

from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.errors import ConformanceError
from vllm_conformance.rollout_files import torch_file
from vllm_conformance.rollout_files.reading import read_file
from vllm_conformance.rollout_files.rollout import Unstarted
from vllm_conformance.wire.routing import decode_routing

RECORDED = Path(__file__).parent / "recorded" / "trainers"
RECIPES = Path(__file__).parents[1] / "examples" / "export"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


SOURCE = lines_of(RECORDED / "source.jsonl")


def whole(each, name):
    """Over the prompt too."""
    return [0] * len(each["prompt_token_ids"]) + each[name]


def vime_sample(each, **changes):
    return {
        "tokens": each["prompt_token_ids"] + each["token_ids"],
        "response_length": len(each["token_ids"]),
        "rollout_log_probs": each["logprobs"],
        "loss_mask": None if all(each["loss_mask"]) else each["loss_mask"],
        "rollout_routed_experts": torch.tensor(each["routed_experts"], dtype=torch.int32),
        "status": "truncated",
    } | changes


def nemo_line(each, **changes):
    ids = each["prompt_token_ids"] + each["token_ids"]
    columns = {"token_ids": ids, "token_loss_mask": whole(each, "loss_mask")}
    columns |= {"generation_logprobs": whole(each, "logprobs"), "prev_logprobs": whole(each, "logprobs")}
    line = {name: values + [0] * (64 - len(ids)) for name, values in columns.items()}
    return {
        name: [value] for name, value in (line | {"input_lengths": len(ids), "sample_loss_mask": 1.0} | changes).items()
    }


def export_line(each, **changes):
    return {
        "token_ids": each["prompt_token_ids"] + each["token_ids"],
        "loss_mask": [*map(bool, whole(each, "loss_mask"))],
        "inference_logprobs": whole(each, "logprobs"),
        "trainer_logprobs": [None, *whole(each, "logprobs")[1:]],
    } | changes


@pytest.fixture
def dump(tmp_path):
    def dump(*samples):
        torch.save({"rollout_id": 0, "samples": list(samples)}, path := tmp_path / "0.pt")
        return path

    return dump


@pytest.fixture
def jsonl(tmp_path):
    def jsonl(*records):
        (path := tmp_path / "file.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        return path

    return jsonl


@pytest.fixture
def file_of(dump, jsonl):
    return lambda name: {
        "vime": lambda: dump(*map(vime_sample, SOURCE)),
        "NeMo-RL": lambda: jsonl(*map(nemo_line, SOURCE)),
        "prime-rl": lambda: jsonl(*map(export_line, SOURCE)),
    }.get(name, lambda: RECORDED / name)()


FORMATS = ["vime", "NeMo-RL", "prime-rl", "traces.jsonl"]
EXPORTED = ["gen_batch.dp.jsonl", "tq_batch.pt.jsonl", "training_input.pkl.jsonl"]


def trained_tokens(rollouts, column="logprobs"):
    """The logprob of each, by the tokens up to it."""
    return [
        ((*each.prompt_ids, *each.token_ids[: place + 1]), pytest.approx(getattr(each, column)[place], abs=1e-4))
        for each in rollouts
        for place in each.trained
    ]


@pytest.mark.parametrize("name", [*FORMATS, *EXPORTED])
def test_each_format_gives_back_the_rollouts_that_went_in(file_of, name):
    found = list(read_file(file_of(name)))
    due = [(tokens, logprob.expected) for tokens, logprob in trained_tokens(read_file(RECORDED / "source.jsonl"))]
    assert trained_tokens(found) == due
    assert {each.trainer for each in found} == {None if name in EXPORTED else name.replace("traces.jsonl", "prime-rl")}
    if name in ("NeMo-RL", "prime-rl", "training_input.pkl.jsonl"):
        assert trained_tokens(found, "trainer_logprobs") == due
    if name in ("vime", *EXPORTED):
        assert [decode_routing(each.routed_experts).tolist() for each in found] == [e["routed_experts"] for e in SOURCE]


@pytest.mark.parametrize("name", FORMATS)
def test_real_rollouts_pass_in_each_format(file_of, name, tmp_path):
    options = AuditOptions(["mini-qwen3"], out=tmp_path / "run")
    found = [replace(each, routed_experts=None) for each in read_file(file_of(name))]  # The routing is made up.
    with in_this_process():
        report = audit_sources([(name, found)], options, lambda line: None).report
    assert (report.findings, report.problems) == ([], [])
    assert report.audit["tokens"]["compared"] == sum(sum(each["loss_mask"]) for each in SOURCE)


def test_the_recipes_still_write_what_they_wrote_in_the_trainers_environments():
    verl, skyrl = (runpy.run_path(str(RECIPES / f"from_{name}.py"))["lines"] for name in ("verl", "skyrl"))
    assert [*verl(torch.load(RECORDED / "gen_batch.tensors.pt"))] == lines_of(RECORDED / "gen_batch.dp.jsonl")
    batch = torch.load(RECORDED / "training_input.tensors.pt")
    assert [*skyrl(batch, 1)] == lines_of(RECORDED / "training_input.pkl.jsonl")


@pytest.mark.parametrize("name", ["gen_batch.dp", "tq_batch.pt", "training_input.pkl"])
def test_a_pickle_is_refused_with_its_recipe(name):
    with pytest.raises(ConformanceError, match=f"{name}.*run code.*examples/export/"):
        read_file(RECORDED / name)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_no_code_from_a_file_runs(tmp_path, save, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    save({"samples": [vime_sample(SOURCE[0], metadata=Touches(tmp_path / "ran"))]}, path := tmp_path / "0.pt")
    with pytest.raises(ConformanceError, match="run code"):
        read_file(path)
    assert not (tmp_path / "ran").exists()


def test_a_dump_may_hold_numpys_arrays_and_numbers(dump):
    each = SOURCE[0]
    routing = np.asfortranarray(np.array(each["routed_experts"], ">i4"))
    changes = {"reward": np.float64(1), "index": np.int64(4), "metadata": [np.zeros(0), np.array(["a", None])]}
    sample = vime_sample(each, rollout_routed_experts=routing, rollout_log_probs=np.array(each["logprobs"]), **changes)
    good, objects = read_file(dump(sample, vime_sample(each, tokens=np.array([1, None]))))
    assert (good.id, good.logprobs.tolist()) == (4, each["logprobs"])
    assert decode_routing(good.routed_experts).tolist() == each["routed_experts"]
    assert "tokens is not valid" in objects.problem


def test_a_samples_status_and_masks(dump):
    found = read_file(
        dump(
            vime_sample(SOURCE[0], status="completed", index=8),
            vime_sample(SOURCE[0], status="aborted", index=9),
            vime_sample(SOURCE[0], status="aborted", tokens=[], response_length=0),
            vime_sample(SOURCE[0], status="failed", remove_sample=True),
            vime_sample(SOURCE[0], status="aborted", response_length=0, rollout_log_probs=None, index=11),
        )
    )
    assert (found := list(found)).pop(2) == Unstarted(3)
    assert [(each.line, each.id, each.finish_reason, len(each.trained)) for each in found] == [
        (1, 8, "stop", 20),
        (2, 9, "abort", 20),
        (4, None, None, 0),
        (5, 11, "abort", 0),
    ]


def test_an_index_that_samples_share_is_no_id(dump):
    assert [each.id for each in read_file(dump(*[vime_sample(SOURCE[0], index=3)] * 2))] == [None, None]


def test_slime_is_told_by_its_timing_events(dump):
    sample = vime_sample(SOURCE[0], trace={"events": [{"name": "generate_and_rm"}, {"name": "sglang_generate"}]})
    assert next(read_file(dump(sample))).trainer == "slime"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"response_length": 999}, "response_length is 999"),
        ({"tokens": []}, "must fill sample.tokens"),
        ({"rollout_log_probs": None}, "must fill sample.rollout_log_probs"),
        ({"loss_mask": [1]}, "loss_mask has 1 values"),
        ({"multimodal_train_inputs": {"pixel_values": torch.zeros(1)}}, "images"),
        ({"rollout_routed_experts": torch.ones(1, dtype=int).expand(2**20, 2**10, 8)}, "the limit is"),
    ],
)
def test_a_dump_without_a_usable_sample_is_refused(dump, changes, cause):
    with pytest.raises(ConformanceError, match=cause):
        read_file(dump(vime_sample(SOURCE[0], **changes)))


def test_other_pt_files_are_refused(dump, tmp_path, monkeypatch):
    def refusal(path):
        with pytest.raises(ConformanceError) as caught:
            read_file(path)
        return str(caught.value)

    good = dump(vime_sample(SOURCE[0]))
    (cut := tmp_path / "cut.pt").write_bytes(good.read_bytes()[:500])
    assert "cut short" in refusal(cut)
    assert "--save-debug-rollout-data" in refusal(RECORDED / "gen_batch.tensors.pt")
    with zipfile.ZipFile(packed := tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"")
    assert "Unpack it" in refusal(packed)
    for limit in ("MOST_PICKLED_BYTES", "MOST_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(torch_file, limit, 100)
            assert "larger than the limit" in refusal(good)


def test_nemo_rls_masks_and_placeholders(jsonl):
    each = SOURCE[0]
    changes = [
        {"sample_loss_mask": 0.0},
        {"prev_logprobs": [0.0] * 64},
        {"input_lengths": 65},
        {"token_loss_mask": [1]},
    ]
    masked, skipped, beyond, short = read_file(jsonl(*(nemo_line(each, **change) for change in changes)))
    assert (masked.token_ids, len(masked.trained), skipped.trainer_logprobs) == (each["token_ids"], 0, None)
    assert "input_lengths is 65" in beyond.problem
    assert "token_loss_mask has 1 values" in short.problem
    with pytest.raises(ConformanceError, match="NeMo-RL log without token ids"):
        read_file(jsonl({"content": [["a"]], "generation_logprobs": [[0.0]]}))


def test_supervised_data_in_a_token_export_does_not_count(jsonl):
    assert len(next(read_file(jsonl(export_line(SOURCE[0], training_mode="sft")))).trained) == 0


def told(parent, *ids):
    return {"parent": parent, "token_ids": ids, "mask": [False] * len(ids)}


def said(parent, *ids):
    """After one token of the template."""
    mask, logprobs = [False] + [True] * len(ids), [-each / 10 for each in ids]
    return {"parent": parent, "sampled": True, "token_ids": [0, *ids], "mask": mask, "logprobs": logprobs}


def episode(nodes, calls=None):
    usual = {"finish_reason": "stop", "sampling": {"temperature": 0.5, "max_tokens": 2}}
    made = [usual | {"node": nth} | (calls or {}).get(nth, {}) for nth, node in enumerate(nodes) if node.get("sampled")]
    return {"traces": [{"id": "t", "nodes": nodes, "calls": made}]}


TWO_TURNS = [told(None, 1), said(0, 2, 9), told(1, 3), said(2, 4, 9)]


def test_branches_are_joined_from_the_root_and_share_no_trained_token(jsonl):
    first, second = read_file(
        jsonl(episode([*TWO_TURNS, told(1, 5), said(4, 6, 9)], {1: {"finish_reason": "tool_calls"}}))
    )
    assert (first.id, first.prompt_ids, first.token_ids) == ("t/3", [1, 0], [2, 9, 3, 0, 4, 9])
    assert (first.logprobs.tolist(), first.trained.tolist()) == ([-0.2, -0.9, 0, 0, -0.4, -0.9], [0, 1, 4, 5])
    assert (first.finish_reason, first.sampling_params) == ("stop", {"temperature": 0.5})
    assert (second.id, second.prompt_ids, second.token_ids) == ("t/5", [1, 0, 2, 9, 5, 0], [6, 9])
    assert second.sampling_params == {"temperature": 0.5, "max_tokens": 2}


@pytest.mark.parametrize(
    ("first", "calls"),
    [
        (said(0, 2, 9), {1: {"finish_reason": "length"}}),
        (said(0, 2, 9), {1: {"sampling": {"temperature": 1.0}}}),
        (said(0, 2, 9), {node: {"sampling": {"presence_penalty": 1.0}} for node in (1, 3)}),
        (said(0, 2, 8), {}),
        (said(0, 2, 2, 9), {}),
        (said(0, 2, 9) | {"logprobs": [-0.2]}, {}),
    ],
)
def test_a_turn_that_is_unlike_the_next_is_judged_alone(jsonl, first, calls):
    one, other = read_file(jsonl(episode([TWO_TURNS[0], first, *TWO_TURNS[2:]], calls)))
    assert (one.token_ids, one.logprobs.tolist()) == (first["token_ids"][1:], first["logprobs"])
    assert (one.finish_reason, other.token_ids) == (calls.get(1, {}).get("finish_reason", "stop"), [4, 9])


def test_a_trace_alone_and_a_failed_episode(jsonl):
    trace = episode([TWO_TURNS[0], said(0, 2, 9) | {"trainer_logprobs": [-1, -2]}])["traces"][0]
    failed, found = read_file(jsonl({"traces": [], "errors": [{}]}, trace))
    assert failed == Unstarted(1)
    assert (found.line, found.id, found.trainer_logprobs.tolist()) == (2, "t", [-1, -2])


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([told(1, 1), said(0, 2)], "not an earlier node"),
        ([told(None, 1), said(0, 2) | {"mask": [True]}], r"nodes\[1\].mask has 1 values"),
        ([told(None), {"parent": 0, "sampled": True}], "enable_token_export"),
    ],
)
def test_a_broken_trace_is_named(jsonl, nodes, cause):
    with pytest.raises(ConformanceError, match=cause):
        read_file(jsonl(episode(nodes)))
