"""Measures `audit.draws` on simulated draws: its false alarms, and the smallest file on which it names each filter.

usage: python benchmarks/audit_draws.py alarms|sizes [--model NAME] [--rollouts FILE] [--files N]

The distributions are the model's own, along the rollouts of a JSONL file. tests/made_up_draws.py draws from them.
"""

import argparse
import json
import sys
from collections import Counter
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from corpus.store import recorded
from made_up_draws import GREEDY, HARMLESS, PLAIN, Engine, logits_along

from vllm_conformance.reference.spectrum import Settings
from vllm_conformance.servers.catalog import resolve_model
from vllm_conformance.servers.model_facts import model_location

_STATED = (PLAIN, Settings(0.7), Settings(top_p=0.9), Settings(1.0, 50), Settings(0.6, 20, 0.95), GREEDY)
_ENGINES = ((0.0, 0.0), (0.04, 0.0), (0.07, 0.0), (0.07, 0.03))
"""The noise on each logit, and the share of tokens on which a router flips."""
_SHAPES = ((4, 64), (16, 16), (16, 48), (8, 256), (200, 16))
_PLANTED = (
    *(Settings(1.0, top_k) for top_k in (1, 20, 40, 50, 200, 1000)),
    *(Settings(top_p=top_p) for top_p in (0.5, 0.9, 0.95, 0.99)),
    *(Settings(min_p=0.05), Settings(0.6, 20, 0.95), Settings(0.7), Settings(0.9)),
)
_LENGTH, _MOST_ROLLOUTS, _ROWS = 64, 1024, 700


def alarms(logits: Any, files: int) -> None:
    """Each engine and setting gets so many small files, one of each harmless kind, and one of 100,000 draws."""
    tried, draws, failed = Counter[str](), Counter[str](), Counter[str]()
    for seed, ((noise, flips), stated) in enumerate(product(_ENGINES, _STATED)):
        engine = Engine(logits, noise, flips, seed)
        plan = [("nothing", *shape) for shape in islice(cycle(_SHAPES), files)]
        for kind, number, length in (*plan, *((kind, 96, 48) for kind in HARMLESS[1:]), ("nothing", 500, 200)):
            faults = engine.judged(engine.harmless(kind, number, length, stated), stated).faults
            tried[kind], draws[kind] = tried[kind] + 1, draws[kind] + number * length
            failed[kind] += bool(faults)
            for each in faults:
                print(f"noise {noise}, flips {flips}, {kind}, {number} of {length}: {each.likely_cause}", flush=True)
    print("| Done to the rollouts | Files | Draws | False alarms |\n|---|---|---|---|")
    for kind, count in tried.items():
        print(f"| {kind} | {count:,} | {draws[kind]:,} | {failed[kind]} |")


def sizes(logits: Any, files: int) -> None:
    """It doubles the file until every one of so many gets the right cause, and then the right values."""
    engine = Engine(logits, 0.04)
    print(
        "| Used, where temperature 1 was stated | Draws to name the cause | Draws to name the values |\n|---|---|---|"
    )
    for true in _PLANTED:
        cause, number, caught = "logprobs-mode" if true == true.unfiltered else "hidden-filter", 1, 0
        while number <= _MOST_ROLLOUTS:
            is_caught = is_named = True
            for _ in range(files):
                found = engine.judged(engine.rollouts(number, _LENGTH, true))
                fits = [Settings(*map(each.get, Settings._fields)) for each in found.figures["draws"]["fits"]]
                is_caught &= [each.cause for each in found.faults] == [cause]
                is_named &= is_caught and fits == [true]
                if not is_caught or (caught and not is_named):
                    break
            caught = caught or number * is_caught
            if is_named:
                break
            number *= 2
        cells = (f"{each * _LENGTH:,}" if 0 < each <= _MOST_ROLLOUTS else "more" for each in (caught, number))
        print(f"| {true} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=["alarms", "sizes"])
    parser.add_argument("--model", default="mini-qwen3")
    parser.add_argument("--rollouts", type=Path, help="default: those that the tests keep for the model")
    parser.add_argument("--files", type=int, help="for each case; default: 150 for alarms, and 3 for sizes")
    given = parser.parse_args()
    lines = (
        map(json.loads, given.rollouts.read_text().splitlines()) if given.rollouts else recorded(given.model, "plain")
    )
    logits = logits_along(model_location(resolve_model(given.model)), lines, _ROWS)
    if given.what == "alarms":
        alarms(logits, given.files or 150)
    else:
        sizes(logits, given.files or 3)


if __name__ == "__main__":
    main()
