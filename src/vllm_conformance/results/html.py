"""A report, a comparison or a matrix as one HTML file that runs nothing and fetches nothing."""

import base64
import hashlib
import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, cast
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from vllm_conformance.results import figures, outline, text
from vllm_conformance.results.answer import answer_of
from vllm_conformance.results.audit import facts
from vllm_conformance.results.audit.plots import audit_plots
from vllm_conformance.results.audit.tokens import coloured, steps
from vllm_conformance.results.cells import Cell
from vllm_conformance.results.changes import Changes, Verdict
from vllm_conformance.results.plots import plots
from vllm_conformance.results.report import Report

_MOST_ROWS = 200
_PACKAGE = "vllm_conformance.results"
_TEMPLATES = Environment(
    loader=PackageLoader(_PACKAGE),
    autoescape=True,
    # Every value passes here, so no template can forget it. Markup is what a macro made of such values.
    finalize=lambda value: value if isinstance(value, Markup) else text.printable(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(text=text, figures=figures, outline=outline, facts=facts, dumps=json.dumps)


def report_html(report: Report) -> str:
    shared: dict[str, Any] = {"report": report, "answer": answer_of(report)}
    if not report.audit:
        return page("report.html", **shared, plots=plots(report), provenance=_provenance(report))
    shared |= {"plots": audit_plots(report), "provenance": _audit_provenance(report)}
    return page("audit.html", **shared, steps=steps(report), coloured=coloured, most_rows=_MOST_ROWS)


def changes_html(changes: Changes) -> str:
    answer, changes = outline.of_a_diff(changes)
    return page("changes.html", changes=changes, answer=answer)


def matrix_html(verdict: str, cells: list[Cell]) -> str:
    releases = list(dict.fromkeys(cell.vllm for cell in cells))
    rows: dict[tuple[str, str | None], list[Cell]] = {}
    for cell in cells:
        rows.setdefault((cell.model, cell.variant), []).append(cell)
    answer = replace(outline.of_a_matrix(cells), verdict=cast(Verdict, verdict))
    return page("matrix.html", answer=answer, cells=cells, releases=releases, rows=rows, link=_link)


def page(template: str, more_styles: Sequence[str] = (), **values: Any) -> str:
    sheets = (files(_PACKAGE) / "templates" / name for name in ("style.css", *more_styles))
    style = "".join(each.read_text(encoding="utf-8") for each in sheets)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return _TEMPLATES.get_template(template).render(values, style=Markup(style), style_digest=digest)


def _link(cell: Cell) -> str:
    """Relative whatever the folder is called: it cannot name a scheme or a host."""
    return f"./{quote(cell.folder, errors='backslashreplace')}/report.html"


def _audit_provenance(report: Report) -> dict[str, Any]:
    audit, shared = report.audit, _provenance(report)
    kept = (
        "Model revision",
        "Suite version",
        "Suite's hardware",
        "Started",
        "Limit on KL (--max-kl)",
        "Seed",
        "Command",
    )
    return {
        "Files": facts.some([each["name"] for each in audit["files"]], _MOST_ROWS),
        "Checkpoints": ", ".join(audit["models"]),
        "Sampling (--sampling)": json.dumps(report.settings["sampling"]) if report.settings["sampling"] else "none",
        "Allowed noise (--noise)": report.server["tolerance"]["noise"],
        "Reference's devices": ", ".join(audit["reference"].get("devices", ())),
        **{name: shared[name] for name in kept},
    }


def _provenance(report: Report) -> dict[str, Any]:
    settings, server, reference = report.settings, report.server, report.reference
    model, flags = settings.get("model") or {}, settings.get("server_flags")
    return {
        "Suite version": settings.get("suite_version"),
        "vLLM version": server.get("version"),
        "vLLM installed from": settings.get("vllm"),
        "Server": server.get("url") or settings.get("url"),
        "Server flags": flags and shlex.join(flags),
        "Logprobs mode": server.get("logprobs_mode"),
        "Model source": model.get("source") or reference.get("model"),
        "Model revision": model.get("revision") or reference.get("revision"),
        "Reference weights": reference.get("model") or (model.get("source") if reference else None),
        "Suite's hardware": settings.get("hardware"),
        "Started": settings.get("started"),
        "Profile": settings.get("profile"),
        "Limit on KL (--max-kl)": settings.get("max_kl") or "none",
        "Seed": settings.get("seed"),
        "Command": settings.get("command"),
    }
