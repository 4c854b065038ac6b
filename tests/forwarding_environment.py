"""A folder for `--vllm` whose `vllm` is forwarding_vllm.py."""

import shlex
import sys
from pathlib import Path


def forwarding_environment(folder, upstream, journal, *flags):
    (record := folder / "lib/python3/site-packages/vllm-0.32.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: vllm\nVersion: 0.32.0\n")
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(sys.executable)
    program = ["env", f"PYTHONPATH={Path(__file__).parent}", sys.executable, "-m", "forwarding_vllm"]
    words = [*program, upstream, journal, *flags]
    (folder / "bin/vllm").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    (folder / "bin/vllm").chmod(0o755)
    return folder
