"""The failing cases of earlier nightly runs, which each new one tries first."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.files import replace_file
from vllm_conformance.judging.stored_run import StoredRun
from vllm_conformance.runner.recall import Recall, failing_cases
from vllm_conformance.servers.cache import cache_folder, cache_key
from vllm_conformance.wire.cases import AnyCase, case_from_json, case_text, requests_in
from vllm_conformance.wire.server import token_cost

MOST_KEPT = 200
_MOST_TOKENS = 8000


def failures_folder(given: Path | None, target: Target) -> Path:
    """Token ids mean the same only under one tokenizer, so each has a folder of its own."""
    folder = (given or cache_folder("failures")) / cache_key(target.text_ids)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConformanceError(f"Cannot keep failures in {folder}: {error.strerror}.") from error
    return folder


def recall_failures(folder: Path, recall: Recall) -> Iterator[str]:
    """Yields notes for the report. Nobody watches a nightly run, so a damaged file does not stop it."""
    paths = _newest_first(folder)[:MOST_KEPT]
    before = recall.count
    for path in paths:
        try:
            kept = json.loads(path.read_bytes())
            recall.add([(kept["sender"], case_from_json(kept["case"]))], Target.from_json(kept["target"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            yield f"{path} is damaged, and was not retried ({type(error).__name__}: {error})."
    if paths:
        yield f"Of {len(paths)} earlier failures in {folder}, {recall.count - before} fit this server and are retried."


def keep_failures(folder: Path, run: StoredRun) -> None:
    """Known faults are left out: their fixed cases meet them every night. So is what was merely in flight when the
    server was lost."""
    failed = {clause.id for clause in run.report.clauses if clause.outcome == "fail"}
    findings = [finding for finding in run.report.findings if not finding.known_fault and finding.clause in failed]
    for sender, case in failing_cases(run, findings):
        kept = {"sender": sender, "case": json.loads(case_text(case)), "target": asdict(run.target)}
        name = "long" if _takes_minutes(sender, case) else cache_key(case_text(case))
        replace_file(folder / f"{sender}-{name}.json", json.dumps(kept).encode())


def _takes_minutes(sender: str, case: AnyCase) -> bool:
    """Only the newest of these is kept, or a lasting fault would make each night longer than the last."""
    return sender.startswith("rollout.") or sum(map(token_cost, requests_in(case))) > _MOST_TOKENS


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.json"), key=lambda path: -path.stat().st_mtime)
