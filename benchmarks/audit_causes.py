"""Plants causes in rollouts from a real vLLM, audits them, and prints the planted causes beside the named ones.

usage: python benchmarks/audit_causes.py collect FOLDER [--model NAME]... [--compact]
       python benchmarks/audit_causes.py plant FOLDER [--model NAME]... [--only PATTERN]...
       python benchmarks/audit_causes.py audit FOLDER [--model NAME]... [--only PATTERN]... [--in-process] [--tell]

`collect` starts two servers for each model and asks for the batches that FOLDER lacks. The other two need no server.
`plant` writes each file to FOLDER/files/, with the command that audits it. `audit` does that and runs them.
tests/corpus/ says what is collected and planted.

examples/rollouts.jsonl is a copy of FOLDER/files/smollm2/example.jsonl.
"""

import argparse
import json
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from audits import in_this_process
from corpus.batches import BATCHES, COMPACT, COMPACT_SIZE, SIZES
from corpus.collecting import Collector
from corpus.outcome import files_of, models_of, outcome_of
from corpus.store import as_jsonl, keep, path_of
from measuring import cost_of
from real_servers import RealServers
from runs import VLLM, VLLM_WITH_ROUTING, call

from vllm_conformance.results.folder import RunFolder
from vllm_conformance.servers import transfer_engine

FLAGS = ["--max-model-len", "512", *transfer_engine.FLAGS]
"""The engine's faults set in at a share of the context."""


def collect(folder: Path, model: str, compact: bool) -> None:
    wanted = COMPACT.get(model, []) if compact else list(BATCHES)
    spec = VLLM_WITH_ROUTING if model.endswith("-moe") else VLLM
    for processed in (False, True):
        names = [name for name in wanted if BATCHES[name].processed == processed]
        if not (names := [name for name in names if not path_of(folder, model, name).exists()]):
            continue
        with (
            tempfile.TemporaryDirectory() as logs,
            RealServers(Path(logs)) as servers,
            servers.serving(model, model, FLAGS, "processed" if processed else None, spec) as server,
        ):
            collector = Collector(server.url, model)
            for name in names:
                lines = collector.collect(name, BATCHES[name], *(COMPACT_SIZE if compact else SIZES[model]))
                keep(folder, model, name, lines)
                print(f"{model} {name}: {sum(len(line['token_ids']) for line in lines):,} tokens", flush=True)


def plant(folder: Path, model: str, patterns: list[str]) -> Iterator[tuple[str, Any, list[str]]]:
    """Each file's name, what was planted in it, and the arguments that audit it."""
    for name, file in files_of(model, folder).items():
        labels = [name, *(file.planted or ["healthy"])]
        if patterns and not any(fnmatch(label, pattern) for label in labels for pattern in patterns):
            continue
        path = folder / "files" / model / f"{name}.jsonl"
        words = ["audit", str(path), *(f"--model={each}" for each in models_of(file, model))]
        words += [f"--logprobs-mode={file.mode}"] if file.mode else []
        words += [f"--sampling={json.dumps(file.sampling)}"] if file.sampling else []
        planted = {cause: sorted(ids) for cause, ids in file.planted.items()}
        about = {"command": shlex.join(["vllm-conformance", *words]), "value": file.value, "planted": planted}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(as_jsonl(file.lines))
        path.with_suffix(".json").write_text(json.dumps(about) + "\n")
        yield name, file, words


def audit(folder: Path, models: list[str], patterns: list[str], in_process: bool, tell: bool) -> int:
    right, tried = Counter[str](), Counter[str]()
    print("| Model | File | Planted | Named | Value planted | Value named | Rollouts listed | Right |")
    print("|---" * 8 + "|")
    for model in models:
        for name, file, words in plant(folder, model, patterns):
            with tempfile.TemporaryDirectory() as out, in_this_process() if in_process else nullcontext():
                ended = call(*words, "--out", out) if in_process else cost_of(*words, "--out", out)
                if not Path(out, "report.json").exists():
                    sys.exit(f"The audit of {model} {name} left no report: {ended}")
                report = RunFolder(Path(out)).load()
            outcome, kind = outcome_of(file, report), "planted" if file.planted else "healthy"
            is_right = not outcome.problems and ended.status == bool(file.planted)
            right[kind], tried[kind] = right[kind] + is_right, tried[kind] + 1
            print(f"| {model} | {name} | {' | '.join(_cells(file, outcome))} | {'yes' if is_right else 'NO'} |")
            for each in report.findings if tell else ():
                print(f"    {each.clause}, {each.cause}, {len(each.rollouts)}: {each.likely_cause or each.observed}")
            for line in [*outcome.problems, *report.problems] if tell else ():
                print(f"    {line}")
            sys.stdout.flush()
    print(
        f"\n{right['planted']} of {tried['planted']} files with a planted cause were judged rightly in full,", end=" "
    )
    print(f"and {right['healthy']} of {tried['healthy']} healthy files passed.")
    return right != tried or not tried


def _cells(file: Any, outcome: Any) -> list[str]:
    planted = sum(map(len, file.planted.values()))
    listed = [f"{planted - len(outcome.missed) - len(outcome.excused)} of {planted}"] if planted else []
    listed += [f"{len(outcome.excused)} too short to tell"] if outcome.excused else []
    listed += [f"{len(outcome.blamed_wrongly)} wrongly"] if outcome.blamed_wrongly else []
    value = " ".join(str(part).lstrip("/") for part in file.value or () if part is not None)
    return [
        ", ".join(file.planted) or "nothing",
        ", ".join(map(str, outcome.named)) or "nothing",
        value,
        outcome.value or "",
        f"{', '.join(listed) or 'none'} (file of {len(file.lines)})",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("step", choices=["collect", "plant", "audit"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append", choices=list(SIZES), help="default: all")
    parser.add_argument("--compact", action="store_true", help="only the few small batches that the tests keep")
    parser.add_argument("--only", action="append", default=[], help="a file's name, a cause or `healthy`; * matches")
    parser.add_argument("--in-process", action="store_true", help="load each model once, in this process")
    parser.add_argument("--tell", action="store_true", help="print the findings under each row")
    given = parser.parse_args()
    models = given.model or list(SIZES)
    if given.step == "audit":
        return audit(given.folder, models, given.only, given.in_process, given.tell)
    for model in models:
        if given.step == "collect":
            collect(given.folder, model, given.compact)
        else:
            print(f"{model}: {len(list(plant(given.folder, model, given.only)))} files")
    return 0


if __name__ == "__main__":
    sys.exit(main())
