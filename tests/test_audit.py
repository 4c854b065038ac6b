"""The audit as a whole: its command, its Python API, batches and budgets."""

import errno
import json
import math
import random
import shutil

import numpy as np
import psutil
import pytest
from audits import audit_of, causes, in_this_process
from corpus import edits
from corpus.checkpoints import checkpoint
from corpus.store import as_jsonl, recorded

from vllm_conformance import ConformanceError, audit
from vllm_conformance.auditing import scoring
from vllm_conformance.auditing.spool import Spool
from vllm_conformance.cli import main
from vllm_conformance.servers.weight_sizes import parameters_in


@pytest.fixture
def small_batches(monkeypatch):
    for name in ("_BATCH_TOKENS", "_JUDGED_TOKENS", "_SMALL_BATCH"):
        monkeypatch.setattr(scoring, name, 300)


def test_the_api_scores_in_a_process_of_its_own_and_leaves_nothing(tmp_path, monkeypatch, capfd, small_batches):
    lines = recorded("mini-qwen3", "plain")
    lines[-2] = edits.shifted(1)(lines[-2])
    monkeypatch.chdir(tmp_path)
    children = set(psutil.Process().children())

    report = audit((line | {"logprobs": np.array(line["logprobs"])} for line in lines), "mini-qwen3")

    assert (report.verdict, causes(report)) == ("fail", {"shifted": {lines[-2]["id"]}})
    assert report.audit["rollouts"]["compared"] == len(lines)
    assert (list(tmp_path.iterdir()), capfd.readouterr()) == ([], ("", ""))
    assert set(psutil.Process().children()) <= children


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"logprobs_mode": "cooked"}, "must be one of raw_logprobs"),
        ({"noise": 5}, "noise must be from 0 to 0.1"),
        ({"budget": 0}, "positive number of minutes"),
        ({"budget": math.inf}, "positive number of minutes"),
        ({"max_kl": -1}, "KL must be a positive number"),
        ({"model": object()}, "name or folder"),
        ({"rollouts": ["nowhere.jsonl"]}, "Cannot read nowhere.jsonl"),
        ({"reference": "off"}, "cannot be off"),
        ({"model": []}, "A model is needed"),
        ({"rollouts": []}, "no rollout"),
        ({"out": __file__ + "/run"}, "Cannot make the run folder"),
    ],
)
def test_the_api_refuses_what_cannot_work(options, words):
    with pytest.raises(ConformanceError, match=words):
        audit(**{"rollouts": recorded("mini-qwen3", "plain"), "model": "mini-qwen3"} | options)


def test_without_ids_a_finding_gives_the_lines_and_damage_is_counted(tmp_path):
    lines = [edits.without("id")(line) for line in recorded("mini-qwen3", "plain")]
    lines[3] = edits.shifted(-1)(lines[3])
    (file := tmp_path / "step.jsonl").write_bytes(b"\n{broken\n" + as_jsonl(lines))

    with in_this_process():
        status = main(["audit", str(file), "--model", "mini-qwen3", "--out", str(tmp_path / "run")])

    report = json.loads((tmp_path / "run" / "report.json").read_bytes())
    assert (status, [(each["cause"], each["rollouts"]) for each in report["findings"]]) == (1, [("shifted", [6])])
    assert [each["line"] for each in report["audit"]["damaged"]] == [2]


def test_a_file_counts_once_and_a_shared_id_gets_its_place(tmp_path, monkeypatch, capsys):
    lines = [line | {"id": nth % 2} for nth, line in enumerate(recorded("mini-qwen3", "plain")[:4])]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_bytes(as_jsonl(lines[:2]) + b'{"traces": []}\n')
    (tmp_path / "b").write_bytes(as_jsonl([lines[2], edits.shifted(1)(lines[3])]))

    with in_this_process():
        main(["audit", "a", "b", str(tmp_path / "a"), "--model", "mini-qwen3", "--out", "run", "-v"])

    figures, screen = json.loads((tmp_path / "run" / "report.json").read_bytes())["audit"], capsys.readouterr().out
    assert [(each["rollouts"], each["unstarted"]) for each in figures["files"]] == [(2, 1), (2, 0)]
    assert figures["ambiguous"] == [{"rollout": 1, "file": "b", "line": 2}]
    assert "at fault are 1 in b, line 2" in screen and "are no rollouts: 1" in screen


def test_a_checkpoint_without_weights_is_named_before_any_is_scored(tmp_path, monkeypatch):
    step = checkpoint("mini-qwen3", "step")
    shutil.copytree(step, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(Spool, "add", None)

    with pytest.raises(ConformanceError, match="weights are missing"):
        audit_of(recorded("mini-qwen3", "plain"), "mini-qwen3", tmp_path / "bare")


def test_a_shard_that_is_missing_is_named(tmp_path):
    (tmp_path / "1.safetensors").touch()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "2.safetensors"}}')

    with pytest.raises(ConformanceError, match=r"lacks 2\.safetensors"):
        parameters_in(tmp_path)


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Spool, "add", full)
    with pytest.raises(ConformanceError, match=r"No space left on device\. Set TMPDIR"):
        audit_of(recorded("mini-qwen3", "plain"))


def test_waivers_may_name_the_clause_of_a_suite_but_no_typo_of_ours(tmp_path):
    def audit_with(clause):
        (file := tmp_path / "w.yaml").write_text(f"waivers: [{{clause: {clause}, reason: r, expires: 2999-01-01}}]")
        return audit_of(recorded("mini-qwen3", "plain")[:1], waivers=file)

    assert [each.status for each in audit_with("acme.no-repeats").waivers] == ["unchecked"]
    with pytest.raises(ConformanceError, match=r"Did you mean audit\.logprobs"):
        audit_with("audit.logprob")


def test_batches_change_no_finding(small_batches):
    lines = recorded("mini-qwen3", "plain") + recorded("mini-qwen3", "step")[:3]
    first, last = [line for line in lines[:16] if len(line["token_ids"]) == 48][::-1][::11][:2]
    first["logprobs"], last["logprobs"] = last["logprobs"], first["logprobs"]

    report = audit_of(lines, "mini-qwen3", checkpoint("mini-qwen3", "step"))

    assert causes(report) == {
        "shifted": {first["id"], last["id"]},
        "other-weights": {each["id"] for each in lines[16:]},
    }


def test_a_budget_samples_the_whole_file_and_still_reads_every_line(small_batches):
    lines = recorded("mini-qwen3", "many")
    late = {line["id"] for line in lines[100:]}
    lines = [edits.lowered(1.0)(line) if line["id"] in late else line for line in lines]
    lines[0]["logprobs"].pop()

    report = audit_of(lines, budget=1e-6)

    found, counts = causes(report), report.audit["rollouts"]
    assert counts["read"] == 200 > counts["sampled"]
    assert 0 < len(found["offset"]) < counts["sampled"] and found["offset"] <= late
    assert found[None] == {lines[0]["id"]}


def test_a_few_tokens_that_are_far_off_are_not_diluted():
    lines, chance = recorded("mini-qwen3", "plain"), random.Random(0)
    burst, single = [line for line in lines if len(line["token_ids"]) == 48][:2]
    burst["logprobs"][-7:] = [each - chance.uniform(1, 3) for each in burst["logprobs"][-7:]]
    single["logprobs"][20] -= 8

    assert causes(audit_of(lines)) == {"late-positions": {burst["id"]}, None: {single["id"]}}


def test_tool_tokens_that_the_mask_lets_through_are_placeholders():
    lines = recorded("mini-qwen3", "turns")
    mask = lines[2].pop("loss_mask")
    lines[2]["logprobs"] = [each if counts else 0.0 for each, counts in zip(lines[2]["logprobs"], mask, strict=True)]

    assert causes(audit_of(lines))["placeholder"] == {lines[2]["id"]}


def test_a_trainer_without_a_number_is_off():
    lines = recorded("mini-qwen3", "plain", trainer=True)
    lines[5]["trainer_logprobs"][0] = float("nan")

    assert causes(audit_of(lines)) == {"trainer": {lines[5]["id"]}}


def test_prompt_ids_of_another_model_keep_it_from_passing():
    lines = recorded("mini-qwen3", "plain")
    lines[0]["prompt_token_ids"][0] = 100_000

    report = audit_of(lines)

    assert (report.verdict, report.audit["rollouts"]["compared"]) == ("incomplete", len(lines) - 1)


@pytest.mark.parametrize(("limit", "verdict"), [(1e-5, "fail"), (0.1, "pass")])
def test_max_kl_is_a_limit_of_the_users_own(limit, verdict):
    assert audit_of(recorded("mini-qwen3", "plain"), max_kl=limit).verdict == verdict


def test_a_file_that_was_mostly_left_out_does_not_pass():
    first, *others = recorded("mini-qwen3", "plain")

    report = audit_of([first, *map(edits.stating(structured_outputs={"regex": ".*"}), others)])

    assert (report.verdict, report.audit["rollouts"]["compared"]) == ("incomplete", 1)


def test_a_stated_temperature_near_zero_excuses_no_draw():
    lines = list(map(edits.stating(temperature=0.01), recorded("mini-qwen3", "plain")))

    assert list(causes(audit_of(lines))) == ["logprobs-mode"]
