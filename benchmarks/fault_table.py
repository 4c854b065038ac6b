"""Runs the suite behind each seeded fault, and prints what caught it and when, beside a schema-only check.

usage: python benchmarks/fault_table.py [--whole] [WORD...]

By default a fault meets only its own clause and the schema. With --whole it meets every clause, which takes several
times as long. Words keep only the faults whose name, clause or server has one of them.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults import KINDS, SEEDED
from real_servers import RealServers

from vllm_conformance.results.folder import RunFolder
from vllm_conformance.results.report import Report
from vllm_conformance.wire.exchange import read_exchanges


def first_catch(report: Report, folder: RunFolder) -> tuple[str, int] | None:
    """The clause whose evidence came first, and how many requests had been sent by then."""
    exchanges = sorted(read_exchanges(folder.exchanges), key=lambda exchange: exchange.started)
    places = {exchange.id: place for place, exchange in enumerate(exchanges, start=1)}
    catches = []
    for finding in (each for each in report.findings if each.outcome == "fail"):
        pooled = "pooled" in finding.where or "bias" in finding.expected
        needs_every_request = pooled and finding.case is None
        catches.append(
            (len(places) if needs_every_request else min(places[each] for each in finding.seen_in), finding.clause)
        )
    return (min(catches)[1], min(catches)[0]) if catches else None


def main(arguments: list[str]) -> int:
    words = [word for word in arguments if word != "--whole"]
    faults = [
        each
        for each in SEEDED
        if not words or any(word in f"{each.name} {each.clause} {each.server}" for word in words)
    ]
    caught = by_schema = 0
    print("| Fault | Kind | Profile | First caught by | After requests | Schema alone |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, RealServers(Path(scratch)) as servers:
        for number, fault in enumerate(sorted(faults, key=lambda each: each.server)):
            folder = RunFolder(Path(scratch, str(number)))
            servers.run_behind(fault, folder.path, whole_suite="--whole" in arguments)
            report = folder.load()
            clause, requests = first_catch(report, folder) or ("MISSED", report.requests)
            schema = any(each.id == "shape.schema" and each.outcome == "fail" for each in report.clauses)
            caught, by_schema = caught + (clause != "MISSED"), by_schema + schema
            cells = [
                fault.name,
                KINDS[fault.kind],
                report.settings["profile"],
                clause,
                requests,
                "caught" if schema else "missed",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\nThe suite caught {caught} of {len(faults)} faults; a schema-only check caught {by_schema}.")
    return caught < len(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
