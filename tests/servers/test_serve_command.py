import json
import os
import subprocess
from pathlib import Path

import pytest

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.catalog import ModelEntry, load_catalog
from vllm_conformance.servers.command import masked, serve_arguments, serve_environment
from vllm_conformance.servers.install import CPU_SPEC, Installation, install

PLAIN = ModelEntry("a/b", "a/b")
ROUTING = "--enable-return-routed-experts"
PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for arguments in json.load(sys.stdin):
    serve.validate(parser.parse_args(["serve", *arguments]))
    print("accepted")
"""


def build(version="0.32.0", cpu=False):
    return Installation(Path("/env/bin/python"), Path("/env/bin/vllm"), version, cpu)


def arguments(installation, *flags, entry=PLAIN, moe=False):
    facts = ModelFacts(8, 8, 0, [0], [0], "bfloat16", moe, {}, [], context_length=32768)
    return serve_arguments(installation, entry, facts, flags, location=entry.source, port=1)


@pytest.mark.parametrize(("version", "needed"), [("0.21.0", False), ("0.30.0rc1", True), ("1.0.0+cu130", True)])
def test_scale_out_is_passed_to_releases_that_have_it(version, needed):
    assert ("--enable-scale-out" in arguments(build(version))) == needed


@pytest.mark.parametrize(
    ("installation", "flags", "expected"),
    [
        (build("0.30.0", cpu=True), [], True),
        (build("0.32.0", cpu=True), [], False),
        (build(), [], True),
        (build(), ["-pp", "2"], False),
        (build(), ["--no-enable-prefix-caching"], False),
        (build(), ["--no-enable-return-routed-experts"], False),
    ],
)
def test_an_moe_returns_routing_where_it_can(installation, flags, expected):
    assert (ROUTING in arguments(installation, *flags, moe=True)) == expected
    assert ROUTING not in arguments(installation, *flags, moe=False)


@pytest.mark.parametrize(
    ("cpu", "flags", "expected"), [(False, [], True), (True, [], False), (False, ["--no-enable-sleep-mode"], False)]
)
def test_a_gpu_build_can_offload_its_weights(cpu, flags, expected):
    assert ("--enable-sleep-mode" in arguments(build(cpu=cpu), *flags)) == expected


def test_the_users_flags_replace_the_entrys_and_ours():
    entry = ModelEntry("a", "a/b", revision="r", flags=("--max-logprobs", "5", "--max-model-len", "9"))
    found = arguments(build("0.21.0", cpu=True), "--max_logprobs", "-1", "--no-enforce-eager", entry=entry)
    assert " ".join(found) == (
        "a/b --revision r --served-model-name a/b "
        "--no-enforce-eager --max-model-len 9 --max_logprobs -1 --host 127.0.0.1 --port 1"
    )


@pytest.mark.parametrize("flag", ["--host", "--port=80", "stray"])
def test_refused_flags_are_named(flag):
    with pytest.raises(ConformanceError, match=flag.partition("=")[0]):
        arguments(build(), flag)


@pytest.mark.parametrize(
    "flags", [["--api-key", "s1", "s2"], ["--api_key=s1"], ["--api-k", "s1"], ["--hf-token", "s1"]]
)
def test_keys_are_masked(flags):
    shown = " ".join(masked([*flags, "--port", "1"]))
    assert "s1" not in shown and "s2" not in shown and shown.endswith("*** --port 1")


@pytest.mark.parametrize(("inherited", "threads"), [({}, "3"), ({"OMP_NUM_THREADS": "7"}, "7")])
def test_threads_are_the_users_choice(inherited, threads):
    assert serve_environment(build(cpu=True), PLAIN, inherited, cores=4)["OMP_NUM_THREADS"] == threads


@pytest.mark.live
def test_real_vllm_parses_every_entrys_flags():
    installation = install(CPU_SPEC, print)
    commands = [arguments(kind, entry=entry) for entry in load_catalog().values() for kind in (installation, build())]
    parsed = subprocess.run(
        [installation.python, "-c", PARSE],
        input=json.dumps(commands),
        env=serve_environment(installation, PLAIN, os.environ, cores=1),
        capture_output=True,
        text=True,
    )
    assert parsed.stdout.splitlines().count("accepted") == len(commands), parsed.stderr
