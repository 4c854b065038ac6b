"""The entries of `models.yaml`, and what `--model` means."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_conformance.errors import ConformanceError
from vllm_conformance.resources import MODELS_FILE, SCHEMAS
from vllm_conformance.servers.gpus import gpu_count
from vllm_conformance.servers.miniature import Miniature
from vllm_conformance.yaml_file import read_document, require_finite

GPU_DEFAULT = "qwen3-0.6b"
CPU_DEFAULT = "smollm2"

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class ModelEntry:
    """A model and how to serve it. `schemas/models.schema.json` describes each field."""

    name: str
    source: str  # a Hugging Face id, an absolute folder, or `miniature:ARCHITECTURE`
    revision: str | None = None
    gpus: int = 0
    flags: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    tolerance: Mapping[str, float] = field(default_factory=dict)
    miniature: Miniature | None = None
    cpu: bool = False  # a CPU build may serve it, whatever `gpus` says
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # `flags`, `requires` and the keys below
    frontend: str = "python"  # or `rust` or `router`
    render_server: bool = False

    def with_variant(self, name: str | None) -> "ModelEntry":
        if name is None:
            return self
        if (variant := self.variants.get(name.strip().lower())) is None:
            known = ", ".join(self.variants) or "none"
            raise ConformanceError(f"The model {self.name} has no variant {name!r}. Its variants: {known}.")
        return replace(
            self,
            flags=self.flags + variant["flags"],
            requires=self.requires + variant["requires"],
            frontend=variant.get("frontend", self.frontend),
            render_server=variant.get("render_server", self.render_server),
        )

    @property
    def on_hub(self) -> bool:
        return self.miniature is None and not Path(self.source).is_absolute()


def resolve_model(
    name_or_id_or_folder: str | None, models_file: Path | None = None, *, cpu: bool = False
) -> ModelEntry:
    """Find the entry that `--model` names, or make a plain one for an id or folder that has none."""
    catalog = load_catalog(models_file)
    if name_or_id_or_folder is None:
        return catalog[CPU_DEFAULT if cpu or not gpu_count() else GPU_DEFAULT]
    wanted = name_or_id_or_folder.strip()
    if wanted.lower() in catalog:
        return catalog[wanted.lower()]

    folder = _folder(wanted, Path.cwd())
    source = folder or wanted
    for entry in catalog.values():
        if entry.source == source or (entry.on_hub and entry.source.lower() == source.lower()):
            return entry
    if folder or _HUB_ID.fullmatch(wanted):
        return ModelEntry(name=source, source=source)
    raise ConformanceError(
        f"Unknown model {wanted!r}. Give a Hugging Face id such as owner/name, a folder, "
        f"or one of: {', '.join(entry.name for entry in catalog.values())}."
    )


def load_catalog(models_file: Path | None = None) -> dict[str, ModelEntry]:
    """The entries by lower-case name: those of `models_file` first, then the built-in ones that it leaves alone."""
    built_in = _read(MODELS_FILE, {})
    if models_file is None:
        return built_in
    own = _read(models_file, built_in)
    return own | {name: entry for name, entry in built_in.items() if name not in own}


def _read(path: Path, built_in: Mapping[str, ModelEntry]) -> dict[str, ModelEntry]:
    entries: dict[str, ModelEntry] = {}
    require_finite(document := read_document(path, SCHEMAS / "models.schema.json"))
    document.require_distinct(("models",))
    for name, keys in document.content["models"].items():
        if "variants" in keys:
            document.require_distinct(("models", name, "variants"))
        try:
            entries[name.lower()] = _entry(name, keys, path.absolute().parent, built_in.get(name.lower()))
        except ValueError as error:
            raise document.error(("models", name), str(error)) from error
    return entries


def _entry(name: str, keys: Mapping[str, Any], directory: Path, built_in: ModelEntry | None) -> ModelEntry:
    if "miniature" in keys:
        recipe = keys["miniature"]
        miniature = Miniature(recipe["architecture"], int(recipe.get("seed", 0)), recipe.get("sharp", False))
        base = ModelEntry(name, f"miniature:{miniature.architecture}{'-sharp' * miniature.sharp}", miniature=miniature)
    elif "source" in keys:
        base = ModelEntry(name, _folder(keys["source"], directory) or keys["source"])
    elif built_in:
        base = built_in
    else:
        raise ValueError("needs `source` (a Hugging Face id or a folder) or `miniature`")
    return replace(
        base,
        revision=keys.get("revision", base.revision),
        gpus=int(keys.get("gpus", base.gpus)),
        cpu=keys.get("cpu", base.cpu),
        flags=_flags(keys["flags"]) if "flags" in keys else base.flags,
        requires=tuple(keys.get("requires", base.requires)),
        frontend=keys.get("frontend", base.frontend),
        render_server=keys.get("render_server", base.render_server),
        tolerance={**base.tolerance, **keys.get("tolerance", {})},
        variants={
            **base.variants,
            **{variant.strip().lower(): _variant(added) for variant, added in keys.get("variants", {}).items()},
        },
    )


def _variant(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {**keys, "flags": _flags(keys.get("flags", [])), "requires": tuple(keys.get("requires", ()))}


def _flags(items: list[str]) -> tuple[str, ...]:
    return tuple(word for item in items for word in _words(item))


def _words(item: str) -> list[str]:
    """Split a list item that holds both a flag and its value, as in `- --max-model-len 1024`."""
    match = re.fullmatch(r"(-[\w.-]+)\s+(.+)", item.strip(), re.DOTALL)
    if not match:
        return [item]
    flag, value = match.groups()
    return [flag, value] if value.startswith(("{", "[")) else [flag, *shlex.split(value)]


def _folder(source: str, directory: Path) -> str | None:
    """The absolute path, if `source` exists under `directory` or can only be a path."""
    try:
        path = directory / Path(source).expanduser()
        is_path = source.startswith(("/", ".", "~")) or source.endswith("/") or (bool(source) and path.exists())
    except (OSError, RuntimeError):  # too long to be a name, or an unknown user's home
        return None
    return str(path.resolve()) if is_path else None
