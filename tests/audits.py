"""Audits with the reference in this process, which spares each the seconds that importing torch takes."""

import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

from vllm_conformance.auditing import scoring
from vllm_conformance.auditing.options import AuditOptions
from vllm_conformance.commands.audit import audit_sources
from vllm_conformance.rollout_files.reading import read_records


@cache
def _model(orders):
    from vllm_conformance.reference.model import load_model

    return load_model(orders)


def _score_here(orders, batches, waiting):
    from vllm_conformance.reference.swapping import score_under_policies

    for jobs in batches:
        started = time.monotonic()
        summary, scores = score_under_policies(lambda these: _model(replace(these, longest=0)), orders, list(jobs))
        yield summary | {"busy_seconds": time.monotonic() - started}, scores


def in_this_process():
    return patch.object(scoring, "score_batches", _score_here)


def audit_of(records, *models, **options):
    """The report on lines of our own format."""
    with in_this_process(), tempfile.TemporaryDirectory() as scratch:
        given = AuditOptions(list(map(str, models or ["mini-qwen3"])), **{"out": Path(scratch) / "run"} | options)
        return audit_sources([("memory", read_records(records))], given, lambda line: None).report


def causes(report):
    """The rollouts at fault, by cause."""
    found = {}
    for finding in report.findings:
        found.setdefault(finding.cause, set()).update(finding.rollouts)
    return found
