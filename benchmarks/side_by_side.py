"""The quick profile of this checkout against that of another, in turns on one running server.

usage: python benchmarks/side_by_side.py --url URL [--against REVISION|FOLDER] [--rounds N] [run's options]

The server must be in dev mode and otherwise idle. With --model, the runs are made with the reference and without.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import CHECKOUT, cold_run

from vllm_conformance.results.folder import RunFolder
from vllm_conformance.wire.address import base_url

TARGET = 1.5


def checkout_of(against: str, scratch: Path) -> Path:
    if Path(against, "src", "vllm_conformance").is_dir():
        return Path(against)
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", against], stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"{against} is neither a checkout nor a revision.")
    (folder := scratch / against.replace("/", "-")).mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def compare(url: str, options: list[str], other: Path, rounds: int) -> float:
    seconds: dict[Path, list[float]] = {other: [], CHECKOUT: []}
    for nth in range(rounds):
        for checkout in reversed(seconds) if nth % 2 else seconds:
            with tempfile.TemporaryDirectory() as out:
                cost = cold_run(url, ["--seed", str(nth + 1), *options], Path(out), checkout)
                report = RunFolder(Path(out)).load()
            seconds[checkout].append(cost.seconds)
            print(
                f"{'this' if checkout == CHECKOUT else other.name:>10}: {cost.seconds:5.1f} s, "
                f"{cost.cpu_seconds:5.1f} s of our CPU, {report.requests} requests, "
                f"{report.coverage['generated_tokens']} generated tokens",
                flush=True,
            )
    return statistics.median(seconds[CHECKOUT]) / statistics.median(seconds[other])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--url", required=True, type=base_url)
    parser.add_argument("--against", default="19fdf33")
    parser.add_argument("--rounds", type=int, default=2)
    given, options = parser.parse_known_args()
    ways = {"without the reference": ["--reference", "off"]}
    if any(option.startswith("--model") for option in options):
        ways["with the reference"] = []
    with tempfile.TemporaryDirectory() as scratch:
        other = checkout_of(given.against, Path(scratch))
        for checkout in (other, CHECKOUT):  # Or the first run would pay for it.
            subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "src"], check=True)
        for way, flags in ways.items():
            ratio = compare(given.url, [*options, *flags], other, given.rounds)
            print(f"Ratio: {ratio:.2f} times {given.against}, {way} (target: {TARGET})", flush=True)


if __name__ == "__main__":
    main()
