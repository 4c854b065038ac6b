"""How far a healthy server's logprobs in decoding, alone, are from its own for the same tokens as a prompt.

usage: python benchmarks/rounding_by_depth.py RUN      a run whose server is still up, and idle
"""

import itertools
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from vllm_conformance.checks.rescoring import paired_positions, scoring_request
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.exchange import Recorder
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Patience, Server

OUTPUTS = 64
DEPTHS = (0, 1, 3, 5, 7, 9, 12, 30)


def main(run: str) -> None:
    target, pairs = StoredRun.open(Path(run)).target, []
    with tempfile.TemporaryDirectory() as scratch, closing(Connection(target.url, None)) as connection:
        server = Server(
            connection, Recorder(Path(scratch), "rounding"), target.served_name, target.dialect, Patience(300), ""
        )
        for nth in range(OUTPUTS):
            params = NEUTRAL | {"temperature": float(nth % 2), "max_tokens": 32, "logprobs": 5, "ignore_eos": True}
            (output,) = server.complete([Request("generate", target.text_ids[3 * nth :][: 4 + nth % 4], params)])
            rescored = server.send_alone(scoring_request(output.prompt_ids + output.token_ids, 10))
            for first, again in paired_positions(output, rescored):
                ours, theirs = first.by_token or {}, again.by_token or {}
                pairs += [(-ours[token], abs(ours[token] - theirs[token])) for token in ours.keys() & theirs.keys()]
    depths, sizes = np.array(pairs).T
    for low, high in itertools.pairwise(DEPTHS):
        if (found := sizes[(depths >= low) & (depths < high)]).size:
            print(
                f"{low} to {high}: {found.size} values, RMS {np.sqrt((found**2).mean()):.3f}, largest {found.max():.2f}"
            )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
