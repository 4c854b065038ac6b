"""The `render.` clauses pass on real servers, and their own logic neither excuses nor invents a fault."""

import json
import zlib
from dataclasses import replace

import pytest
from made_up import TARGET, target

from vllm_conformance.contract.expect import Ledger, recording_into
from vllm_conformance.families.render.prompts import expect_params_kept
from vllm_conformance.probe.rendering import probe_rendering
from vllm_conformance.strategies.pictures import png
from vllm_conformance.wire.connection import Answer
from vllm_conformance.wire.exchange import Exchange
from vllm_conformance.wire.placeholders import safe_features
from vllm_conformance.wire.rendering import RENDER
from vllm_conformance.wire.request import Request

IMAGE_CLAUSES = [f"render.image-{name}" for name in ("placeholders", "generate", "caches", "second-turn")]


@pytest.mark.live
def test_a_real_vllm_has_only_the_catalogued_faults(miniature, run):
    result = run("--url", miniature, "--model", "mini-qwen3", "--only", "render", "--workers", 0)
    absent = {name for name, outcome in result.outcomes.items() if outcome == "not-applicable"}
    assert (result.status, absent) == (0, {"render.server", *IMAGE_CLAUSES}), result.output
    if result.report["server"]["version"].startswith("0.32."):
        assert {finding["known_fault"]["id"] for finding in result.report["findings"]} == {
            "render-drops-max-tokens-16",
            "derender-keeps-the-stop",
            "tokenize-drops-reasoning-content",
        }


@pytest.mark.live
@pytest.mark.server("render-server")
def test_a_real_render_server_agrees(servers, miniature, run):
    result = run("--url", miniature, *servers.companions("render-server"), "--only", "render.server", "--workers", 0)
    assert result.outcomes == {"render.server": "pass"}, result.output


@pytest.mark.live
@pytest.mark.server("smolvlm")
def test_images_pass_on_smolvlm(miniature, run):
    clauses = [*IMAGE_CLAUSES, "render.template"]
    result = run("--url", miniature, "--model", "smolvlm", "--only", ",".join(clauses), "--workers", 0)
    assert result.outcomes.pop("render.image-placeholders") in ("pass", "known"), result.output
    assert result.outcomes.items() >= dict.fromkeys(clauses[1:], "pass").items(), result.output


@pytest.mark.parametrize(
    ("version", "asked", "rendered", "kept"),
    [
        ("0.32.0", {"top_k": 0, "temperature": 1.0}, {}, True),
        ("0.32.0", {"top_k": 0}, {"top_k": 20}, False),
        ("0.32.0", {"seed": 0}, {}, False),
        ("0.32.0", {"max_tokens": 16}, {}, False),
        (None, {"max_tokens": 16}, {}, False),
        ("0.21.0", {"max_tokens": 16}, {}, True),
        ("0.32.0", {"stop_token_ids": [5]}, {"stop_token_ids": [2, 5]}, True),
    ],
)
def test_a_key_may_be_left_out_only_at_generates_default(version, asked, rendered, kept):
    body = json.dumps({"token_ids": [1], "sampling_params": rendered})
    reply = TARGET.dialect.read(Exchange("main-1", "test", "private", RENDER, {}, 200, body, 0.0, 0.0))
    with recording_into(ledger := Ledger(lambda violation: None)):
        expect_params_kept(Request("chat", params=asked), reply, target(version=version))
    assert (ledger.failures == 0) == kept


class Answering:
    """Gives every probe one status."""

    def __init__(self, status):
        self.connection = self
        self.ask = lambda *request: Answer(status, "{}", 0.0, 0.0)


@pytest.mark.parametrize(("status", "present"), [(400, True), (500, True), (404, False), (405, False), (501, False)])
def test_only_a_missing_route_is_absent(status, present):
    probed = probe_rendering(Answering(status), TARGET)
    assert {probed.has(feature) for feature in ("tokenize", "responses", "render", "derender", "images")} == {present}


@pytest.mark.parametrize(
    ("flags", "comparable"),
    [
        (["--chat-template-content-format", "string"], True),
        (["--chat_template=own.jinja"], False),
        (["--default-chat-template-kwargs.enable_thinking", "false"], False),
    ],
)
def test_a_servers_own_template_is_not_held_to_the_models(flags, comparable):
    known = target(model=replace(TARGET.model, has_chat_template=True), model_location="/model")
    assert probe_rendering(Answering(400), known, flags).has("chat_template") == comparable


def test_a_picture_has_every_pixel():
    pixels = zlib.decompressobj().decompress(png((1, 2, 3), 5, 8).partition(b"IDAT")[2])
    assert (len(pixels), pixels[:4]) == (8 * (1 + 3 * 5), bytes([0, 1, 2, 3]))


@pytest.mark.parametrize(
    ("ids", "mask", "sent"),
    [
        ([1, 9, 9, 9, 9, 9], {}, {"offset": 1, "length": 5}),
        ([1, 8, 9, 9, 9, 8], {}, {"offset": 2, "length": 3}),
        ([1, 8, 9, 9, 9, 8], {"is_embed": None}, {"offset": 1, "length": 5, "is_embed": None}),
        ([1, 9, 9, 8, 9, 9], {}, None),
    ],
)
def test_a_placeholder_that_would_kill_the_engine_is_not_sent(ids, mask, sent):
    features = {"mm_placeholders": {"image": [{"offset": 1, "length": 5} | mask]}}
    assert safe_features({"token_ids": ids, "features": features}) == (sent and {"mm_placeholders": {"image": [sent]}})
