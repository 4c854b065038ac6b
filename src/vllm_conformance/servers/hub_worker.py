"""Does the work that needs huggingface_hub or transformers, in a process that soon ends.

Run as a script by `hub.py`: it reads a JSON request from one file and writes the answer to another. Given no files,
it answers one line of its input at a time, for as long as that stays open.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

_HUB_TIMEOUT_SECONDS = 7
_LONGEST_CHARACTER = 4
_SMALL_FILES = [
    *("config.json", "generation_config.json", "*processor_config.json", "*.index.json", "chat_template*"),
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "special_tokens_map.json", "added_tokens.json"),
]
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SAMPLING_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}


class ModelError(Exception):
    """Its message is meant for the user as it stands."""


def download(source: str, revision: str | None, patterns: list[str]) -> dict[str, Any]:
    """Fetch the model's small files and those that match `patterns`, or find them in the cache."""
    import huggingface_hub as hub
    from huggingface_hub import constants

    endpoint = constants.ENDPOINT
    try:
        # Any answer will do. The hub's own client retries for minutes, and may have no timeout at all.
        hub.get_session().head(endpoint, timeout=_HUB_TIMEOUT_SECONDS)
        unreachable = None
    except Exception as error:  # its type depends on the HTTP library of the hub's release
        unreachable = ModelError(
            f"{source} is not in the local cache, and {endpoint} cannot be reached ({_summary(error)}). "
            "Check the network, or give the model's folder."
        )
    try:
        folder = hub.snapshot_download(
            source,
            revision=revision,
            allow_patterns=_SMALL_FILES + patterns,
            ignore_patterns=["*/*", "consolidated*"],
            local_files_only=unreachable is not None,
        )
    except Exception as error:
        raise unreachable or _refusal(source, revision, error) from error
    if unreachable and not (Path(folder) / "config.json").is_file():
        raise unreachable
    return {"folder": folder, "offline": unreachable is not None}


def listing(source: str, revision: str | None) -> dict[str, Any]:
    """Fetch only the small files, and give the size and blob of each large one, if the hub or its mirror tells."""
    import huggingface_hub as hub

    snapshot, large, parameters = download(source, revision, []), [], None
    if not snapshot["offline"]:
        with suppress(Exception):  # The index of the shards has a total too.
            info = hub.model_info(source, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS)
            large = [(file.rfilename, file.lfs.size, file.lfs.sha256) for file in info.siblings or () if file.lfs]
            parameters = info.safetensors and info.safetensors.total
    return {"folder": snapshot["folder"], "large": large, "parameters": parameters}


def _refusal(source: str, revision: str | None, error: Exception) -> ModelError:
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    model = f"{source} at revision {revision}" if revision else source
    if status in (401, 403, 404):
        return ModelError(
            f"{model} is not a folder here, and the model hub does not give it (HTTP {status}). "
            "Check the name and revision; a private or gated model needs HF_TOKEN."
        )
    return ModelError(f"Cannot download {model}: {_summary(error)}")


def _folder(location: str, revision: str | None, trust_remote_code: bool) -> Path:
    if Path(location).is_absolute():
        return Path(location)
    return Path(download(location, revision, ["*.py"] if trust_remote_code else [])["folder"])


def facts(location: str, revision: str | None, texts: list[str], trust_remote_code: bool) -> dict[str, Any]:
    folder = _folder(location, revision, trust_remote_code)
    if not (folder / "config.json").is_file():
        raise ModelError(f"{location} is not a model: it has no config.json.")
    if not any(any(folder.glob(name)) for name in ("tokenizer.json", "vocab*", "*.model", "*.tiktoken")):
        # transformers would make an empty one.
        raise ModelError(f"{location} has no tokenizer: tokenizer.json is missing.")

    from transformers import AutoConfig, AutoTokenizer

    config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    text_config = config.get_text_config()
    generation = _generation_config(folder, config)
    listed = generation.get("eos_token_id")
    eos_ids = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    marked_special = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    return {
        "vocab_size": text_config.vocab_size,
        "tokenizer_size": len(tokenizer),
        "eos_id": tokenizer.eos_token_id,
        "eos_ids": [index for index in dict.fromkeys(eos_ids) if index is not None],
        "special_ids": sorted({*tokenizer.all_special_ids, *marked_special}),
        "dtype": str(config.dtype or text_config.dtype or "float32"),
        "moe": any(getattr(text_config, name, None) for name in _EXPERT_COUNTS),
        "model_type": text_config.model_type,
        "experts": _experts(text_config),
        "sampling_defaults": {
            name: generation[key] for key, name in _SAMPLING_FIELDS.items() if generation.get(key) is not None
        },
        "encoded": [tokenizer.encode(text, add_special_tokens=False) for text in texts],
        "context_length": getattr(text_config, "max_position_embeddings", None),
        "has_chat_template": bool(_processor_template(folder) or tokenizer.chat_template),
        "remote_code": trust_remote_code,
        "quantisation": _quantisation(config) or _quantisation(text_config),
        "media_ids": [
            found
            for kind in ("image", "video", "audio")
            if isinstance(found := getattr(config, f"{kind}_token_id", None), int)
        ],
    }


def _quantisation(config: Any) -> dict[str, Any] | None:
    found = getattr(config, "quantization_config", None)
    return dict(found) if found else None


def _processor_template(folder: Path) -> str | None:
    path = folder / "chat_template.json"
    return json.loads(path.read_bytes()).get("chat_template") if path.is_file() else None


@cache
def _tokenizer(location: str, revision: str | None, trust_remote_code: bool) -> tuple[Any, str | None]:
    from transformers import AutoTokenizer

    folder = _folder(location, revision, trust_remote_code)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code), _processor_template(folder)


def template(
    location: str, revision: str | None, trust_remote_code: bool, messages: list[Any], arguments: dict[str, Any]
) -> dict[str, Any]:
    """The texts and ids that the chat template makes of the messages: none if it refuses them."""
    tokenizer, of_processor = _tokenizer(location, revision, trust_remote_code)
    # vLLM prefers a processor's template, unless there are tools and the tokenizer has one too.
    chosen = None if arguments.get("tools") and tokenizer.chat_template else of_processor
    texts = []
    for days in (0, -1, 1):  # Some templates write the date, and the server may be in another time zone.
        clock = Mock(now=Mock(return_value=datetime.now() + timedelta(days=days)))
        try:
            # transformers turns a function among the arguments into text, so its own clock is set.
            with patch("transformers.utils.chat_template_utils.datetime", clock):
                texts.append(tokenizer.apply_chat_template(messages, chat_template=chosen, tokenize=False, **arguments))
        except ImportError:
            raise
        except Exception:  # A template can raise anything.
            break
    return {"prompts": {text: tokenizer.encode(text, add_special_tokens=False) for text in dict.fromkeys(texts)}}


def pieces(location: str, revision: str | None, trust_remote_code: bool, sequences: list[list[int]]) -> dict[str, Any]:
    """The text that each token adds. A character that takes several tokens goes to the last of them."""
    tokenizer, _ = _tokenizer(location, revision, trust_remote_code)
    known = range(len(tokenizer))

    def text(ids: list[int]) -> str:
        return str(tokenizer.decode([each for each in ids if each in known], clean_up_tokenization_spaces=False))

    def of(ids: list[int]) -> Iterator[str]:
        context = done = 0  # Alone, a token may lose its leading space, so it is decoded after the one before.
        for end, token in enumerate(ids, 1):
            longer = text(ids[context:end])
            if token not in known:
                yield f"<id {token}>"
            elif longer.endswith("\ufffd") and end - done < _LONGEST_CHARACTER and end < len(ids):
                yield ""
            else:
                yield longer[len(text(ids[context:done])) :]
                context, done = done, end

    return {"pieces": [list(of(ids)) for ids in sequences]}


def _experts(config: Any) -> dict[str, Any] | None:
    """The shape of the model's routing, for the architectures whose layout is known."""
    if config.model_type not in ("qwen3_moe", "granitemoe"):
        return None
    layers, step = config.num_hidden_layers, getattr(config, "decoder_sparse_step", 1)
    listed = getattr(config, "mlp_only_layers", None) or ()
    return {
        "layers": layers,
        "count": next(count for name in _EXPERT_COUNTS if (count := getattr(config, name, None))),
        "per_token": config.num_experts_per_tok,
        "dense_layers": [layer for layer in range(layers) if layer in listed or (layer + 1) % step],
    }


def _generation_config(folder: Path, config: Any) -> dict[str, Any]:
    """Like vLLM, fall back on the model's own config only when the file is missing."""
    path = folder / "generation_config.json"
    if path.is_file():
        return dict(json.loads(path.read_bytes()))
    eos = getattr(config, "eos_token_id", None)
    return {"eos_token_id": getattr(config.get_text_config(), "eos_token_id", None) if eos is None else eos}


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _answer(request: str) -> str:
    task, model, arguments = json.loads(request)
    tasks: dict[str, Any] = {each.__name__: each for each in (facts, download, listing, template, pieces)}
    try:
        return json.dumps({"result": tasks[task](model, **arguments)})
    except ModelError as error:
        return json.dumps({"error": str(error)})
    except Exception as error:  # transformers raises nearly every type for a broken folder
        return json.dumps({"error": f"Cannot load the model {model}: {type(error).__name__}: {_summary(error)}"})


def main(files: list[str]) -> None:
    # transformers imports torch whenever it is installed, which costs seconds and 500 MB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    if files:
        request, answer = map(Path, files)
        answer.write_text(_answer(request.read_text(encoding="utf-8")), encoding="utf-8")
        return
    answers, sys.stdout = sys.stdout, sys.stderr  # A model's own code may print.
    with suppress(Exception):  # The first question will meet the same error, and report it.
        from transformers import AutoTokenizer  # noqa: F401
    for line in sys.stdin:
        print(_answer(line), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
