"""The model that checkpoints and adapters are derived from: its tensors, and which of them does what."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers.tensor_files import HEAD, Floats, Stored, language_config, stored_in, weight_files

FEED_FORWARD = re.compile(r"mlp|moe|feed_forward")
_IN_A_LAYER = re.compile(r"\.\d+\.")


class Source:
    def __init__(self, folder: Path, instead: str) -> None:
        """`instead` tells the user what to do about a model that nothing can be derived from."""
        self.folder, self.files = folder, weight_files(folder)
        if not self.files:
            raise ConformanceError(f"Nothing can be derived from {folder}, which has no .safetensors file. {instead}")
        self.tensors = stored_in(*self.files)
        self.config = language_config(folder)
        if self.config.get("quantization_config") or any(each.dtype.startswith("F8") for each in self.tensors.values()):
            raise ConformanceError(f"Nothing can be derived from {folder}, whose weights are quantised. {instead}")

        # transformers leaves defaults out of a config, so a vocabulary is recognised by its size among the rest.
        outer = {name: each for name, each in self.tensors.items() if each.shape and not _IN_A_LAYER.search(name)}
        vocabulary = self.config.get("vocab_size") or max((each.shape[0] for each in outer.values()), default=0)
        self.by_token = [name for name, each in outer.items() if each.shape[0] == vocabulary]
        """The tensors that have an entry for each token."""
        self.head = next((name for name in self.by_token if HEAD.search(name)), None)
        matrices = [name for name in self.by_token if name != self.head and len(outer[name].shape) == 2]
        if not matrices:
            raise ConformanceError(f"Nothing can be derived from {folder}, which has no token embeddings. {instead}")
        self.embedding = min(matrices, key=len)
        self.hidden = self.tensors[self.embedding].width
        self.prefix = "".join(f"{part}." for part in self.embedding.split(".")[:-2])
        """Of the language model's tensors, such as `model.`."""

    @cached_property
    def tied(self) -> bool:
        """A checkpoint may hold the shared tensor under both names."""
        if self.head is None or self.config.get("tie_word_embeddings"):
            return True
        return np.array_equal(self.tensors[self.head].read(0, 64), self.tensors[self.embedding].read(0, 64))

    @cached_property
    def layers(self) -> dict[str, dict[str, Stored]]:
        """The language model's tensors by the prefix of their layer, and then by the rest of their name."""
        layers, pattern = (
            defaultdict[str, dict[str, Stored]](dict),
            re.compile(rf"({re.escape(self.prefix)}\w+\.\d+\.)"),
        )
        for name, tensor in self.tensors.items():
            if found := pattern.match(name):
                layers[found[1]][name[found.end() :]] = tensor
        return {prefix: layers[prefix] for prefix in sorted(layers, key=lambda each: int(each.split(".")[-2]))}

    def norms_before(self, prefix: str) -> tuple[str, str]:
        """The names of those that feed a layer's attention and its MLP. The model may lack them."""
        # Where a norm follows each half of the layer, as in Gemma, `post_attention_layernorm` does not feed the MLP.
        second = "pre_feedforward" if "post_feedforward_layernorm.weight" in self.layers[prefix] else "post_attention"
        return f"{prefix}input_layernorm.weight", f"{prefix}{second}_layernorm.weight"

    @cached_property
    def norm_offset(self) -> float:
        """Gemma and others multiply by 1 + weight. No config says so, only the model's code."""
        kind, package = str(self.config.get("model_type")).removesuffix("_text"), find_spec("transformers")
        code = (
            [Path(package.origin).parent / "models" / kind / f"modeling_{kind}.py"]
            if package and package.origin
            else []
        )
        texts = (file.read_bytes() for file in [*code, *self.folder.glob("modeling_*.py")] if file.is_file())
        return float(any(re.search(rb"\* \(1(\.0)? \+ self\.weight", text) for text in texts))

    def offset_of(self, name: str) -> float:
        return self.norm_offset if name.startswith(self.prefix) and re.search(r"norm\w*\.weight$", name) else 0.0


def random_for(seed: int, purpose: str) -> np.random.RandomState:
    """Unlike Generator's, RandomState's stream is frozen, so a stored seed gives the same numbers on any machine."""
    return np.random.RandomState(np.frombuffer(hashlib.sha256(f"{seed} {purpose}".encode()).digest(), "<u4"))


def signs(random: np.random.RandomState, count: int) -> Floats:
    """Half of them are negative, so that even a few are never all alike."""
    return np.where(random.permutation(count) % 2, np.float32(1), np.float32(-1))


@contextmanager
def writing(folder: Path, source: Source) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if folder.samefile(source.folder):
            raise ConformanceError(f"{folder} holds the model itself, so nothing is written there.")
        yield
    except OSError as error:
        raise ConformanceError(f"Cannot write to {folder}: {error.strerror or error}.") from error
