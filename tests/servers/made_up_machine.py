"""GPUs and a model hub that are not there."""

import hashlib
import json
import os
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from vllm_conformance.servers.miniature import Miniature, miniature_folder

GIB = 2**30
QWEN3_30B = 30_532_122_624
"""Its parameters."""


def give_gpus(folder, monkeypatch, used, *, total=None, cuda="13.0", visible=None):
    """An nvidia-smi with a GPU for each number of GiB in `used`. Each has 80 GiB unless `total` says otherwise."""
    sizes = list(enumerate(zip(used, total or [80] * len(used), strict=True)))
    listing = "\n".join(f"GPU {nth}: Made-up (UUID: GPU-{nth}abc)" for nth, _ in sizes)
    memory = "\n".join(f"{nth}, GPU-{nth}abc, {held * 1024}, {size * 1024}" for nth, (held, size) in sizes)
    (program := folder / "gpus" / "nvidia-smi").parent.mkdir(exist_ok=True)
    program.write_text(
        f'#!/bin/sh\ncase $1 in\n--list-gpus) echo "{listing}";;\n--query*) echo "{memory}";;\n'
        f'*) echo "| NVIDIA-SMI 1.0   Driver Version: 1.0   CUDA Version: {cuda} |";;\nesac\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)


@contextmanager
def hub_with_a_large_model(folder, monkeypatch, size, lists_sizes=False):
    """It has a miniature's small files, and claims one shard of that size. Yields the paths that it was asked for."""
    commit, shard = "a" * 40, "model-00001-of-00001.safetensors"
    small = (path for path in miniature_folder(Miniature("qwen3")).iterdir() if path.suffix != ".safetensors")
    files = {path.name: path.read_bytes() for path in small}
    index = {"metadata": {"total_size": 1 if lists_sizes else size}, "weight_map": {"lm_head.weight": shard}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    sizes = {name: len(content) for name, content in files.items()} | {shard: size}
    siblings = [{"rfilename": name} for name in files] + [{"rfilename": shard}]
    if lists_sizes:
        siblings[-1] |= {"size": size, "lfs": {"size": size, "sha256": "b" * 64, "pointerSize": 1}}
    tree = [{"type": "file", "path": name, "size": sizes[name], "oid": f"{nth:040}"} for nth, name in enumerate(sizes)]
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            name = self.path.partition("?")[0].rpartition("/")[2]
            listing = tree if "/tree/" in self.path else {"id": "owner/large", "sha": commit, "siblings": siblings}
            content = json.dumps(listing).encode() if self.path.startswith("/api/") else files.get(name)
            self.send_response(404 if content is None else 200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            self.wfile.write(content or b"" if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        try:
            yield asked
        finally:
            hub.shutdown()
