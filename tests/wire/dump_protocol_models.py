"""Run by a vLLM environment's Python: writes its protocol models' schemas and sample replies to the file named."""

import importlib
import json
import sys
from importlib.metadata import version
from pathlib import Path

# The models move between releases; each tuple holds the places where one group has lived.
MODULES = [
    ("scale_out.token_in_token_out.protocol", "serve.disagg.protocol"),
    ("serve.engine.protocol", "openai.engine.protocol"),
    ("openai.chat_completion.protocol",),
    ("openai.completion.protocol",),
]
REPLIES = {
    "generate-response": ["GenerateResponse", *(f"Generate{mode}Response" for mode in ("Tokens", "Text", "Derender"))],
    "generate-chunk": [
        "GenerateStreamResponse",
        *(f"Generate{mode}StreamResponse" for mode in ("Tokens", "Text", "Derender")),
    ],
    "chat-response": ["ChatCompletionResponse"],
    "chat-chunk": ["ChatCompletionStreamResponse"],
    "completions-response": ["CompletionResponse"],
    "error": ["ErrorResponse"],
}
REQUESTS = {"generate-request": ["GenerateRequest"], "chat-request": ["ChatCompletionRequest"]}
# Declared as any string, but the server writes only certain ones.
MEANINGFUL = {"finish_reason": "stop", "token": "token_id:1"}


def find_classes():
    classes = {}
    for places in MODULES:
        for place in places:
            try:
                module = importlib.import_module(f"vllm.entrypoints.{place}")
            except ModuleNotFoundError as error:
                if not error.name.startswith("vllm.entrypoints."):
                    raise
            else:
                classes |= {name: value for name, value in vars(module).items() if isinstance(value, type)}
    return classes


def invent(schema, definitions, full, field=None):
    """A value that fits `schema`. Unless `full`, it leaves the optional scalars to their defaults."""
    schema = resolve(schema, definitions)
    if field in MEANINGFUL:
        return MEANINGFUL[field]
    if "const" in schema or "enum" in schema:
        return schema.get("const") or schema["enum"][0]
    if schema["type"] == "array":
        return [invent(schema["items"], definitions, full)]
    if "properties" in schema:
        return {
            name: invent(member, definitions, full, name)
            for name, member in schema["properties"].items()
            if full or name in schema.get("required", ()) or resolve(member, definitions)["type"] in ("array", "object")
        }
    if isinstance(schema.get("additionalProperties"), dict):
        return {"1": invent(schema["additionalProperties"], definitions, full)}
    return {"object": {}, "string": "a", "integer": 1, "number": -0.5, "boolean": True}[schema["type"]]


def resolve(schema, definitions):
    if "$ref" in schema:
        return definitions[schema["$ref"].rpartition("/")[2]]
    return resolve(schema["anyOf"][0], definitions) if "anyOf" in schema else schema


def describe(model, is_reply):
    schema = model.model_json_schema()
    if not is_reply:
        return {"schema": schema}
    full, lean = (model.model_validate(invent(schema, schema["$defs"], full)) for full in (True, False))
    return {"schema": schema, "full": full.model_dump(mode="json"), "lean": lean.model_dump(mode="json")}


def main():
    classes = find_classes()
    models = {
        kind: [describe(classes[name], kind in REPLIES) for name in names if name in classes]
        for kind, names in (REPLIES | REQUESTS).items()
    }
    Path(sys.argv[1]).write_text(json.dumps({"version": version("vllm"), "models": models}))


if __name__ == "__main__":
    main()
