"""Faults in render, derender, /tokenize and images."""

from faults.registry import breaks
from vllm_conformance.wire.rendering import DERENDER, RENDER, RESPONSES, RESPONSES_RENDER, TOKENIZE

IMAGES = {"server": "vlm", "every_path": True}


def reply_to(call, path):
    return call.forward() if call.path == path else None


def messages_to(call, *paths):
    return (call.body or {}).get("messages", []) if call.path in paths else []


@breaks("render.schema", kind=14, every_path=True)
def rendered_ids_are_strings(call):
    if reply := reply_to(call, RENDER):
        reply["token_ids"] = [str(each) for each in reply["token_ids"]]


@breaks("render.template", kind=14, every_path=True)
def every_route_strips_messages(call):
    for message in messages_to(call, call.path):
        if isinstance(message["content"], str):
            message["content"] = message["content"].strip()


@breaks("render.routes-agree", kind=14, every_path=True)
def tokenize_ignores_tools(call):
    if call.path == TOKENIZE:
        call.body.pop("tools", None)


@breaks("render.routes-agree", kind=14, every_path=True)
def responses_lose_tool_results(call):
    if call.path == RESPONSES_RENDER:
        call.body["input"] = [item for item in call.body["input"] if item.get("type") != "function_call_output"]


@breaks("render.served-prompt", kind=14, every_path=True)
def responses_add_instructions(call):
    if call.path == RESPONSES and call.body:
        call.body["instructions"] = "Be brief."


@breaks("render.server", kind=14, every_path=True, flags=("--render-url", "{url}"), probed=True)
def render_server_thinks_otherwise(call):
    if messages_to(call, RENDER) and "model" not in call.body:
        call.body["chat_template_kwargs"] = {"enable_thinking": False}


@breaks("render.truncation", kind=14, every_path=True)
def truncation_keeps_the_start(call):
    if call.body and "truncate_prompt_tokens" in call.body:
        call.body["truncation_side"] = "right"


@breaks("render.request-template", kind=9, every_path=True)
def template_is_silently_ignored(call):
    if call.body:
        call.body.pop("chat_template", None)


@breaks("render.sampling-params", kind=9, every_path=True)
def render_drops_the_seed(call):
    if reply := reply_to(call, RENDER):
        reply["sampling_params"].pop("seed", None)


@breaks("render.sampling-params", kind=9, every_path=True)
def models_top_k_replaces_zero(call):
    if call.path == RENDER and call.body.get("top_k") == 0:
        del call.body["top_k"]


@breaks("render.then-generate", kind=14, every_path=True, with_model=True)
def render_omits_the_generation_prompt(call):
    if messages_to(call, RENDER):
        call.body["add_generation_prompt"] = False


@breaks("render.derender", kind=1, every_path=True)
def derender_loses_the_first_token(call):
    if call.path == DERENDER and call.body:
        ids = call.body["generate_response"]["choices"][0]["token_ids"]
        del ids[: len(ids) > 1]


@breaks("render.image-placeholders", kind=14, **IMAGES)
def placeholders_are_one_late(call):
    if (reply := reply_to(call, RENDER)) and reply["features"]:
        for placeholder in reply["features"]["mm_placeholders"]["image"]:
            placeholder["offset"] += 1


@breaks("render.image-generate", kind=14, **IMAGES)
def generate_ignores_features(call):
    if call.route == "generate":
        call.body.pop("features", None)


@breaks("render.image-caches", kind=13, **IMAGES)
def caches_know_images_by_their_place(call):
    if call.route == "generate" and (features := call.body.get("features")):
        features["mm_hashes"] = call.memory.setdefault(str(features["mm_placeholders"]), features["mm_hashes"])


@breaks("render.image-second-turn", kind=13, **IMAGES)
def second_image_is_the_first_again(call):
    if call.route == "generate" and (features := call.body.get("features")):
        for member in filter(features.get, ("mm_hashes", "kwargs_data", "mm_metadata")):
            items = features[member]["image"]
            items[1:] = items[:1] * len(items[1:])
