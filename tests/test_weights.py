"""New weights: healthy servers pass, a finding names the checkpoint, and a server is left as it was found."""

import errno
import shutil
import signal
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from faults import SEEDED
from made_up import TARGET, target
from proofs import DECLARED
from proxy import Raw, proxy
from real_servers import GPU_NOISE, entry_of
from runs import COMMAND, VLLM, VLLM_WITH_ROUTING, finish, start
from safetensors.numpy import save_file

from vllm_conformance.checks import steps
from vllm_conformance.checks.updates import Updater, in_custody
from vllm_conformance.errors import ConformanceError
from vllm_conformance.options import RunOptions
from vllm_conformance.probe.reach import Identity
from vllm_conformance.probe.updating import probe_updating
from vllm_conformance.runner import checkpoints
from vllm_conformance.runner.provision import Needs
from vllm_conformance.runner.scratch import Scratch
from vllm_conformance.servers import room, transfer_engine
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.derived import derive_checkpoint
from vllm_conformance.servers.install import Installation
from vllm_conformance.servers.model_facts import model_location
from vllm_conformance.wire import control
from vllm_conformance.wire.connection import Answer
from vllm_conformance.wire.custody import Custody
from vllm_conformance.wire.interrupts import interrupt
from vllm_conformance.wire.server import Patience, Server
from vllm_conformance.wire.steps import Step

PUSH = ("--model", "mini-qwen3", "--weights", "auto", "--disruptive", "--workers", 0)
QUICKLY = (*PUSH, "--reference", "off")
LOUDLY = "THE SERVER IS NOT ON THE WEIGHTS THAT IT BEGAN WITH"
FAULTS = {fault.name: fault for fault in SEEDED}
ORDINARY = ["reload", "transfer", "across-a-pause", "versions", "cache", "restored", "logprobs"]
with_and_without_noise = pytest.mark.parametrize("noise", [GPU_NOISE, pytest.param(0, marks=pytest.mark.extended)])


@pytest.fixture(scope="module")
def home():
    return Path(model_location(entry_of("dense")))


@pytest.fixture(scope="module")
def newer(home, tmp_path_factory):
    derive_checkpoint(home, folder := tmp_path_factory.mktemp("step-7"), seed=7)
    return folder


def post(url, path, **body):
    return httpx.post(url + path, json=body, timeout=60, trust_env=False).raise_for_status().json()


def scores(url):
    params = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
    return post(url, "/inference/v1/generate", token_ids=list(range(900, 920)), sampling_params=params)[
        "prompt_logprobs"
    ]


def healthy(servers, clause, server, noise):
    fault = replace(FAULTS["reload_ignores_its_path"], clause=f"weights.{clause}", server=server, in_engine=None)
    return servers.judge(fault, noise)


def provided(*, version="0.32.0", on=TARGET, **options):
    """The flags, the target and the problems of a run on a made-up server."""
    options, problems = RunOptions(**options), []
    installation = None if options.url else Installation(Path(), Path(), version, cpu=True)
    entry = resolve_model(options.model).with_variant(options.variant) if options.model else None
    clauses, scratch = [each.clause for each in DECLARED.values()], Scratch(shared=False)
    provision = checkpoints.provide_checkpoints(
        Needs(options, clauses, entry, lambda: None, installation, scratch, print, add_problem=problems.append)
    )
    try:
        return tuple(provision.flags), provision.complete(on, None), problems
    finally:
        scratch.remove()


def test_a_plain_run_derives_checkpoints_and_adds_no_flags():
    flags, found, _ = provided(model="mini-qwen3")
    assert (flags, list(found.checkpoints), found.has("bad_updates")) == ((), ["auto-1", "auto-2"], False)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({"weights": ["auto"]}, True),
        ({"only": ["weights.transfer"]}, True),
        ({"variant": "weights"}, True),
        ({"variant": "weights", "version": "0.21.0"}, False),
        ({"variant": "weights", "server_flags": ["--worker-extension-cls", "mine.Extension"]}, False),
    ],
)
def test_a_run_that_asks_for_weights_adds_the_transfer_engine_where_it_can(options, added):
    flags, found, _ = provided(model="mini-qwen3", **options)
    assert (flags, found.has("bad_updates")) == (transfer_engine.FLAGS if added else (), True)


def test_a_large_model_is_derived_from_only_when_asked(monkeypatch):
    monkeypatch.setattr(checkpoints, "_LARGEST_UNASKED", 1000)
    _, plain, problems = provided(model="mini-qwen3")
    assert ("give --weights auto" in plain.absent["checkpoints"], problems) == (True, [])
    assert provided(model="mini-qwen3", weights=["auto"])[1].checkpoints


@pytest.mark.parametrize("weights", [[], ["auto"]])
def test_a_short_disk_is_a_skip_or_if_weights_were_asked_for_a_problem(monkeypatch, weights):
    monkeypatch.setattr(room, "free_disk", lambda folder: 1000)
    _, found, problems = provided(model="mini-qwen3", weights=weights)
    assert ("set TMPDIR" in found.absent["checkpoints"], len(problems)) == (True, len(weights))


def test_anothers_server_gets_no_weights_unless_asked_and_allowed():
    assert provided(url="x", model="mini-qwen3", only=["weights"])[1].checkpoints == {}
    shared = target(absent={"disruption": "give --disruptive"})
    _, found, problems = provided(url="x", model="mini-qwen3", weights=["auto"], on=shared)
    assert (found.checkpoints, "--disruptive" in problems[0]) == ({}, True)


def test_anothers_moe_on_a_cpu_is_spoilt_only_by_name():
    moe = target(updating=replace(TARGET.updating, reload_harm="it spoils"), absent={"weight_transfer": "none"})
    options = {"url": "x", "model": "mini-qwen3", "weights": ["auto"], "on": moe}
    assert not provided(**options)[1].has("weight_reload")
    assert provided(**options, only=["weights.reload"])[1].has("weight_reload")


def test_unfit_folders_are_refused_before_anything_is_sent(tmp_path, home):
    for folder, words in [(tmp_path / "typo", "does not exist"), (tmp_path, "has no weights")]:
        with pytest.raises(ConformanceError, match=words):
            provided(model="mini-qwen3", weights=[str(folder)])
    with pytest.raises(ConformanceError, match="needs --model"):
        provided(url="x", weights=["auto"])
    copy = shutil.copytree(home, tmp_path / "copy")
    assert "has the same weights as" in provided(model="mini-qwen3", weights=[str(copy)])[2][0]


def test_without_a_model_a_folder_is_held_to_the_servers_own(tmp_path, home):
    save_file({"model.norm.weight": np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    _, found, problems = provided(url="x", weights=[str(tmp_path)], on=target(served_root=str(home)))
    assert (found.checkpoints, "is of another model" in problems[0]) == ({}, True)


@pytest.mark.parametrize(
    ("started_on_the_model", "label", "checksums", "folder", "due"),
    [
        (True, "default", None, "", True),
        (True, "7", {"norm": "1"}, "", True),
        (True, "7", None, "/saved", "would go unseen"),
        (False, "7", None, "/saved", True),
        (False, "default", None, "", "without a path"),
        (None, "7", None, "", "without a path"),
        (None, "default", None, "", False),
    ],
)
def test_answers_that_fit_the_model_do_not_make_every_reload_safe(started_on_the_model, label, checksums, folder, due):
    custody = Custody(lambda answers: True, lambda: started_on_the_model, version=label, checksums=checksums)
    updater = Updater(SimpleNamespace(custody=custody), target(updating=replace(TARGET.updating, home=folder)))
    if isinstance(due, str):
        with pytest.raises(ConformanceError, match=due):
            updater._vouch([])
    else:
        assert (updater._vouch([]), custody.in_place_from) == (due, folder)


def probed(**config):
    """A made-up server with four replicas of one worker."""

    def ask(path):
        return SimpleNamespace(json=lambda: {"world_size": 4 if path.endswith("true") else 1})

    return probe_updating(SimpleNamespace(ask=ask), Identity("model", 256, "0.32.0", "", config), TARGET)


@pytest.mark.parametrize(("balancer", "replicas"), [("none", 4), ("external", 2), ("hybrid", 2)])
def test_only_the_replicas_behind_the_url_are_asked(balancer, replicas):
    found = probed(parallel_config={f"data_parallel_{balancer}_lb": True, "data_parallel_size_local": 2})
    assert found.updating.replicas == replicas


@pytest.mark.parametrize(
    ("method", "ours", "spared"), [("eagle3", False, True), ("ngram", False, False), ("mtp", True, False)]
)
def test_anothers_draft_model_is_never_dropped(method, ours, spared):
    server, found = SimpleNamespace(is_ours=ours), probed(speculative_config={"method": method})
    assert bool(list(steps._lacks(server, found, [Step.sleep(2)]))) is spared


def test_a_full_disk_stops_no_call_that_puts_the_server_back():
    def full(exchange):
        raise OSError(errno.ENOSPC, "No space left on device")

    def post_all(calls, seconds, on_answer):
        on_answer(0, Answer(200, "{}", 0.0, 0.0))

    connection = SimpleNamespace(post_all=post_all, despite_a_halt=nullcontext)
    recorder = SimpleNamespace(add=full, next_id=lambda: "main-1")
    server = Server(connection, recorder, "model", TARGET.dialect, Patience(1), "weights.reload")
    assert [send(control.RESUME).exchange.status for send in (server.send_regardless, server.send_last)] == [200, 200]
    with pytest.raises(OSError, match="No space"):
        server.send_alone(control.PAUSE)


def test_ctrl_c_does_not_wait_for_the_reference_that_comes_before_an_update(monkeypatch):
    monkeypatch.setattr(Updater, "take_custody", lambda updater: (interrupt(), pytest.fail("it went on")))
    server, found = SimpleNamespace(custody=Custody(), is_ours=False), target(checkpoints={"a": None})
    for held in (in_custody(server, found), steps.staged(server, found, [Step.update("a", "reload")])):
        with pytest.raises(KeyboardInterrupt) as raised, held:
            pass
        assert raised.value.__context__ is None


@pytest.mark.live
@with_and_without_noise
@pytest.mark.parametrize("clause", ["transfer", "versions", "default-path"])
def test_what_a_plain_run_leaves_out_raises_no_alarm(servers, clause, noise):
    judgement = healthy(servers, clause, "dense", noise)
    assert judgement.result.outcome == ("known" if clause == "default-path" else "pass"), judgement


@pytest.mark.live
@pytest.mark.server("moe")
@with_and_without_noise
def test_an_moes_routing_follows_and_a_transfer_mends_what_a_reload_spoils(servers, noise):
    before = scores(servers.url("moe"))
    assert healthy(servers, "routing", "moe", noise).result.outcome == "pass"
    (finding,) = healthy(servers, "reload", "moe", noise).findings
    assert (finding.key, scores(servers.url("moe"))) == ("reload-spoils-experts", before)


@pytest.mark.live
def test_without_the_reference_a_finding_still_says_which_checkpoint_the_answers_fit(servers):
    (finding,) = servers.judge(FAULTS["reload_is_one_behind"], GPU_NOISE).findings
    assert (finding.expected, finding.observed) == (
        "answers of checkpoint auto-1",
        "answers that fit the original weights",
    )


@pytest.mark.live
@pytest.mark.parametrize(
    "path", ["/update_weights", *(pytest.param(each, marks=pytest.mark.extended) for each in ("/resume", "/wake_up"))]
)
def test_after_ctrl_c_the_server_has_its_weights_and_its_label_back(miniature, tmp_path, path):
    def interrupts(call):
        call.memory["updated"] = call.memory.get("updated") or call.path == "/update_weights"
        if call.memory["updated"] and call.path.startswith(path) and call.memory.setdefault("first", call) is call:
            process.send_signal(signal.SIGINT)
            time.sleep(0.3)

    before, only = scores(miniature), "weights.colocated" if path == "/wake_up" else "weights.versions"
    with proxy(miniature, interrupts, every_path=True) as url:
        (scratch := tmp_path / "scratch").mkdir()
        process = start(tmp_path / "run", "--url", url, *QUICKLY, "--only", only, env={"TMPDIR": str(scratch)})
        result = finish(process, tmp_path / "run")
    assert (result.status, LOUDLY in result.output, scores(miniature)) == (2, False, before), result.output
    assert httpx.get(f"{miniature}/weight_info", trust_env=False).json() == {"weight_version": "default"}
    assert not list(scratch.glob("vllm-conformance-*"))


@pytest.mark.extended
@pytest.mark.parametrize("noise", [GPU_NOISE, 0])
@pytest.mark.parametrize("name", ["dense", pytest.param("moe", marks=pytest.mark.server("moe"))])
def test_a_healthy_server_follows_every_update(run, servers, name, noise):
    with servers.under(name, noise) as url:
        before = scores(url)
        result = run("--url", url, *PUSH, "--model", entry_of(name).name, "--only", "weights")
        assert (result.status, scores(url)) == (0, before), result.output
    due = {*ORDINARY, "routing"} - {"reload"} if name == "moe" else ORDINARY
    assert result.having("pass") == {f"weights.{clause}" for clause in due}
    assert result.known_faults == {"reload-spoils-experts" if name == "moe" else "reload-path-sticks"}
    assert result.output.count("Keeping the cache across an update is no fault") == 2


@pytest.mark.extended
def test_a_users_own_checkpoint_is_pushed_under_its_name(run, miniature, newer):
    result = run("--url", miniature, *PUSH[:2], "--weights", newer, "--disruptive", "--only", "weights.logprobs")
    assert (result.status, f"checkpoint {newer.name}" in result.output) == (0, True), result.output


@pytest.mark.extended
@pytest.mark.parametrize("only", ["weights.reload", "lifecycle.reload-weights"])
@pytest.mark.parametrize("reference", ["cpu", "off"])
def test_a_trainers_weights_are_left_alone(run, servers, home, newer, only, reference):
    """Without the reference, it is their label that gives them away."""
    url = servers.url("dense")
    servers.reload(newer)
    post(url, "/update_weight_version", new_version="7" if reference == "off" else "default")
    try:
        before = scores(url)
        result = run("--url", url, *PUSH, "--reference", reference, "--only", only)
        assert (result.status, result.report["findings"], scores(url)) == (2, [], before), result.output
        assert "may be newer than those on disk" in result.output
    finally:
        servers.reload(home)
        post(url, "/update_weight_version", new_version="default")


@pytest.mark.extended
def test_a_trainers_weights_that_were_saved_are_kept(run, servers, home, newer):
    """A transfer leaves the path of a reload at the original folder."""
    url = servers.url("dense")
    for call in (control.PAUSE, control.INIT_TRANSFER, *control.update("transfer", str(newer)), control.RESUME):
        post(url, call.path, **call.extra)
    try:
        before = scores(url)
        words = ("--url", url, "--model", newer, "--disruptive", "--workers", 0, "--only", "lifecycle.reload-weights")
        for more, status in [((), 2), (("--weights", "auto"), 0)]:
            result = run(*words, *more)
            assert (result.status, result.report["findings"], scores(url)) == (status, [], before), result.output
    finally:
        servers.reload(home)


@pytest.mark.extended
@pytest.mark.server("its own")
def test_a_users_folder_that_no_server_could_start_on_is_no_finding(run, newer, tmp_path):
    folder = shutil.copytree(newer, tmp_path / "with-a-value-head")
    save_file({"v_head.weight": np.ones((1, 8), np.float32)}, folder / "v_head.safetensors")
    result = run("--vllm", VLLM, "--model", "mini-qwen3", "--weights", folder, "--only", "weights.reload")
    assert (result.status, result.report["findings"]) == (2, []), result.output
    assert f"The server cannot load {folder}" in result.output


@pytest.mark.extended
def test_weights_that_nothing_gave_away_are_reported_as_lost(run, servers, home, newer):
    servers.reload(newer)
    result = run("--url", servers.url("dense"), *QUICKLY, "--only", "weights.restored")
    servers.reload(home)
    assert (result.status, result.report["findings"], LOUDLY in result.output) == (2, [], True), result.output


@pytest.mark.extended
@pytest.mark.parametrize("hides_the_model", [False, True])
@pytest.mark.parametrize("only", ["weights.reload", "weights.transfer"])
def test_a_folder_that_the_server_cannot_read_is_no_finding(run, miniature, home, tmp_path, only, hides_the_model):
    model = shutil.copytree(home, tmp_path / "auto-copy") if hides_the_model else "mini-qwen3"

    def hides_the_derived_folders(call):
        for holder, key in (("kwargs", "weights_path"), ("update_info", "folder")):
            if "auto-" in (arguments := (call.body or {}).get(holder) or {}).get(key, ""):
                arguments[key] += "-elsewhere"

    before = scores(miniature)
    with proxy(miniature, hides_the_derived_folders, every_path=True) as url:
        result = run("--url", url, *QUICKLY, "--model", model, "--only", only)
    assert (result.status, result.report["findings"], scores(miniature)) == (2, [], before), result.output
    assert "set TMPDIR to a folder that both sides see" in result.output


@pytest.mark.extended
def test_a_server_that_cannot_be_put_back_is_reported_loudly(run, servers, home):
    def takes_one_update(call):
        updates = call.path in ("/collective_rpc", "/start_weight_update")
        return Raw(500) if updates and call.memory.setdefault("first", call) is not call else None

    with proxy(servers.url("dense"), takes_one_update, every_path=True) as url:
        result = run("--url", url, *QUICKLY, "--only", "weights.reload,weights.restored")
    servers.reload(home)
    assert result.outcomes == {"weights.reload": "fail", "weights.restored": "not-applicable"}, result.output
    assert LOUDLY in result.output


@pytest.mark.extended
def test_a_finding_is_replayed_step_by_step(run, servers):
    with servers.under("dense", fault="reload_skips_a_path_that_it_has_seen") as url:
        found = run("--url", url, *QUICKLY, "--only", "weights.reload")
    replay = (found.folder, "--url", url, "--weights", "auto", "--disruptive", "--reference", "off")
    with servers.under("dense", fault="reload_skips_a_path_that_it_has_seen"):
        again = run(*replay, command=(*COMMAND, "replay"))
    (finding,) = found.report["findings"]
    assert finding["observed"].startswith("answers that fit checkpoint auto-2")
    assert (again.status, again.report["findings"][0]["case"]) == (1, finding["case"]), again.output
    assert run(*replay, command=(*COMMAND, "replay")).status == 0


@pytest.mark.extended
@pytest.mark.server("its own")
@pytest.mark.parametrize(("vllm", "model"), [(VLLM, "mini-qwen3"), (VLLM_WITH_ROUTING, "mini-qwen3-moe")])
def test_one_command_checks_the_loop_and_meets_the_upstream_faults(run, vllm, model):
    result = run("--vllm", vllm, "--model", model, "--only", "weights")
    theirs = {"reload-spoils-experts"} if "moe" in model else {"reload-path-sticks", "incomplete-checkpoint-accepted"}
    assert (result.status, result.known_faults) == (0, {"refused-update-kills", *theirs}), result.output
    assert result.having("pass") >= {f"weights.{clause}" for clause in ORDINARY[1:]}
