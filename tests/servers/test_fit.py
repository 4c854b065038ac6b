"""Which GPUs a server gets, and what is refused before a download. The machines are made up."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from made_up_machine import GIB, QWEN3_30B, give_gpus, hub_with_a_large_model

from vllm_conformance.commands.matrix.local import Local
from vllm_conformance.commands.matrix.plan import Job, plan
from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.options import RunOptions
from vllm_conformance.runner import serving
from vllm_conformance.servers import fit, hub, room
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.servers.fit import demand_of
from vllm_conformance.servers.gpus import gpu_names
from vllm_conformance.servers.launch import _confinement
from vllm_conformance.servers.weight_sizes import Weights, weigh

PLAIN = ModelEntry("m", "owner/large")
ROUTER = replace(PLAIN, frontend="router")
FACTS = ModelFacts(8, 8, 0, [0], [0], "bfloat16", False, {}, [])


@pytest.fixture
def allot(tmp_path, monkeypatch):
    def allot(used, flags="", entry=PLAIN, facts=FACTS, size=GIB, width=2, memory=512 * GIB, **machine):
        give_gpus(tmp_path, monkeypatch, used, **machine)
        monkeypatch.setattr(fit, "weigh", lambda entry, say: Weights(size, size // width))
        monkeypatch.setattr(fit, "free_memory", lambda: memory)
        return demand_of(entry, facts, flags.split(), print).allot(gpu_names() if used else None)

    return allot


@pytest.mark.parametrize(
    ("used", "flags", "more", "gpus"),
    [
        ([70, 0, 0], "", {}, ["1"]),
        ([0, 70, 0, 0, 0, 0], "-tp 2 --data_parallel_size=2", {}, ["0,2,3,4"]),
        ([70, 0, 0], "-pp 2", {}, ["1,2"]),
        ([70, 0, 0], "--tensor-parallel 2", {}, ["1,2"]),
        ([70, 0, 0], "--pipeline_par=2", {}, ["1,2"]),
        ([70, 0], "--device-ids 0 --distributed-exec ray", {}, ["1"]),
        ([70, 0, 0], "--config sizes.yaml", {}, ["1,2"]),
        ([0], "-tp 8 --distributed-executor-backend ray", {}, ["0"]),
        ([0, 0, 70, 0], "", {"visible": "2,3"}, ["3"]),
        ([0, 70, 0], "", {"visible": "GPU-1a,GPU-2a"}, ["GPU-2a"]),
        ([0, 0], "", {"total": [8, 80]}, ["1"]),
        ([70, 0], "", {"total": [80, 24], "visible": "0,1"}, ["0"]),  # CUDA's 0 need not be nvidia-smi's.
        ([1], "", {"total": [8]}, ["0"]),
        ([0, 70, 0], "", {"entry": ROUTER, "size": 57 * GIB}, ["0", "2"]),
        ([70, 0], "", {"entry": ROUTER}, ["1", "1"]),
    ],
)
def test_a_server_gets_idle_gpus_among_those_that_the_user_allows(allot, used, flags, more, gpus):
    allotment = allot(used, flags, **more)
    assert ([",".join(each) for each in allotment.gpus], allotment.warnings) == (gpus, [])


@pytest.mark.parametrize(
    ("flags", "more", "gpus"),
    [
        ("--device-ids 3", {}, [["3"]]),
        ("--device-ids=2,3 -tp 2", {}, [["2", "3"]]),
        ("--device-ids 1", {"visible": "0,2"}, [["2"]]),
        ("--device-ids GPU-2abc", {}, [["GPU-2abc"]]),
        ("--device-ids 3", {"entry": ROUTER}, [["3"], ["3"]]),
    ],
)
def test_device_ids_are_the_users_choice_and_no_variable_is_set(allot, flags, more, gpus):
    allotment = allot([70, 0, 0, 0], flags, **more)
    assert (allotment.gpus, allotment.warnings, _confinement(allotment, 0)) == (gpus, [], {})


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ("", {"visible": "1"}),
        ("--gpu-memory-utilization 0.2", {}),
        ("--gpu-memory-util 0.2", {}),
        ("--device-ids 1", {}),
    ],
)
def test_a_busy_gpu_is_shared_only_if_the_user_says_so(allot, flags, more):
    allotment = allot([70, 40], flags, **more)
    assert (allotment.gpus, "GPU 1 has 40.0 GiB in use" in allotment.warnings[0]) == ([["1"]], True)


@pytest.mark.parametrize(
    ("used", "flags", "more", "cause"),
    [
        ([70], "", {}, "needs 1 idle GPU, and GPU 0 has 70.0 GiB in use"),
        ([0, 70, 70], "", {"visible": "1,2"}, "needs 1 idle GPU"),
        ([0, 70], "-tp 2", {}, "needs 2 idle GPUs"),
        ([0, 0], "-tp 2 -dp 2", {}, "needs 4 GPUs"),
        ([0, 0, 0], "--device-ids 2", {"visible": "1,2"}, "--device-ids has 2, and the server sees only GPU 1,2"),
        ([0, 0], "--device-ids 1", {"size": 57 * GIB, "total": [80, 24]}, "24.0 GiB on GPU 1"),
        ([0], "", {"size": 57 * GIB, "total": [24]}, "need 57.0 GiB, and it can have 24.0 GiB on GPU 0"),
        ([0, 0], "-dp 2", {"size": 57 * GIB, "total": [40, 40]}, "need 114.0 GiB"),
        ([0], "", {"size": 57 * GIB, "entry": ROUTER}, "32.0 GiB on GPU 0, which its two workers share"),
        ([], "", {"size": 57 * GIB, "memory": 24 * GIB}, "need 57.0 GiB of memory, and 24.0 GiB is free"),
    ],
)
def test_what_cannot_fit_is_refused(allot, used, flags, more, cause):
    with pytest.raises(ConformanceError, match=cause):
        allot(used, flags, **more)


@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ("-tp 2", {}),
        ("--quantization fp8", {}),
        ("--cpu-offload-gb 30", {}),
        ("", {"width": 4}),
        ("-dp 2", {"facts": replace(FACTS, moe=True)}),
    ],
)
def test_what_may_fit_is_not_refused(allot, flags, more):
    assert allot([0, 0], flags, size=57 * GIB, total=[40, 40], **more).gpus


@pytest.mark.parametrize(
    ("memory", "flags", "added"), [(64, "", []), (32, "", ["--no-enable-sleep-mode"]), (32, "--enable-sleep-mode", [])]
)
def test_sleep_mode_is_off_where_the_host_cannot_hold_the_weights(allot, memory, flags, added):
    allotment = allot([0], flags, size=57 * GIB, memory=memory * GIB)
    assert (allotment.flags, len(allotment.warnings)) == (added, len(added))


@pytest.mark.parametrize(("total", "disk", "cause"), [(24, 500, "can have 24.0 GiB"), (80, 30, "HF_HUB_CACHE")])
def test_a_run_is_refused_before_the_install_and_the_weights(tmp_path, monkeypatch, total, disk, cause):
    give_gpus(tmp_path, monkeypatch, [0], total=[total])
    monkeypatch.setattr(room, "free_disk", lambda folder: disk * GIB)
    monkeypatch.setattr(serving, "install", lambda spec, say: pytest.fail("It installs."))
    monkeypatch.setattr(serving, "load_model_facts", lambda *_: FACTS)
    run = serving.Serving(RunOptions(vllm="0.35.0", model="owner/large"), print)
    run.read_options()
    with (
        hub_with_a_large_model(tmp_path, monkeypatch, 2 * QWEN3_30B, lists_sizes=disk == 30) as asked,
        pytest.raises(ConformanceError, match=f"56.9 GiB.*{cause}"),
    ):
        run.prepare()
    assert not [path for path in asked if path.endswith(".safetensors")]


def test_only_this_revisions_files_count_as_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "hub_cache", lambda: tmp_path / "hub")
    (blobs := tmp_path / "hub/models--owner--large/blobs").mkdir(parents=True)
    (blobs / f"{'b' * 64}.incomplete").write_bytes(bytes(300))
    (blobs / ("c" * 64)).write_bytes(bytes(1000))
    with hub_with_a_large_model(tmp_path, monkeypatch, 1000, lists_sizes=True):
        assert weigh(PLAIN, print) == Weights(size=1000, parameters=500, missing=700)


@pytest.mark.parametrize(
    ("variant", "flags", "most", "gpus"),
    [
        ("router", [], 8, 2),
        ("router", ["-tp", "2"], 8, 4),
        ("router", [], 1, 1),
        ("tp2", [], 8, 2),
        ("dp2", [], 8, 2),
        ("dp2", ["-tp", "4"], 1, 8),
    ],
)
def test_a_cell_is_planned_with_the_gpus_of_all_its_engines(variant, flags, most, gpus):
    (job,) = plan(["0.35.0"], ["qwen3-30b-a3b"], [variant], RunOptions(server_flags=flags), True, most)
    assert job.gpus == gpus


def test_two_builds_that_differ_only_in_what_is_masked_get_a_cell_each():
    specs = [f"https://host/vllm-1-py3-none-any.whl?build={nth}" for nth in (1, 2, 2)]
    assert [job.options.vllm.typed for job in plan(specs, [], [], RunOptions(), True)] == specs[:2]


def test_a_matrix_leaves_a_gpu_that_was_taken_after_it_began(tmp_path, monkeypatch):
    give_gpus(tmp_path, monkeypatch, [70])
    reasons = []
    Local(["0"], print).run([Job("cell", RunOptions(), gpus=1)], 0, lambda job, why: reasons.append(why))
    assert reasons == ["other jobs have taken the GPUs that it needs"]


V2 = ("memory.max", "memory.current", "inactive_file")
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@pytest.mark.parametrize(
    ("membership", "group", "names"),
    [
        ("0::/", "", V2),
        ("0::/pod/container", "pod", V2),
        ("4:memory:/docker/not-mounted-here\n0::/", "memory", V1),
        ("4:memory:/slurm/job", "memory/slurm/job", V1),
    ],
)
def test_what_a_live_server_holds_of_a_container_is_not_free(tmp_path, monkeypatch, membership, group, names):
    (tmp_path / "membership").write_text(membership)
    (tmp_path / "pod/container").mkdir(parents=True)
    for name, text in (("memory.max", "max"), ("memory.current", "1")):
        (tmp_path / "pod/container" / name).write_text(text)
    (folder := tmp_path / group).mkdir(parents=True, exist_ok=True)
    for name, text in ((names[0], 128 * GIB), (names[1], 120 * GIB), ("memory.stat", f"{names[2]} {10 * GIB}")):
        (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(room, "CGROUPS", tmp_path)
    monkeypatch.setattr(room, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1024 * GIB))
    assert room.free_memory() == 18 * GIB
