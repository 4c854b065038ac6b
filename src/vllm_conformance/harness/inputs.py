"""The files that a run's options name. All are read before anything is installed or sent."""

from dataclasses import dataclass, field
from typing import Self

from vllm_conformance.clients.contract import Contract, resolve_clients, shipped, shipped_files
from vllm_conformance.harness.clause import Clause, all_clauses, client_clause, names_in, select
from vllm_conformance.harness.options import RunOptions
from vllm_conformance.results.report import Waiver, client_id
from vllm_conformance.servers.catalog import load_catalog
from vllm_conformance.signoff.stored_run import Contracts, StoredRun
from vllm_conformance.signoff.waivers import load_waivers


@dataclass(frozen=True)
class Inputs:
    contracts: Contracts = field(default_factory=lambda: Contracts([], []))
    only: list[str] = field(default_factory=list)
    """With the clauses that a selected client relies on."""
    waivers: list[Waiver] = field(default_factory=list)
    baseline: StoredRun | None = None
    replayed: StoredRun | None = None

    @classmethod
    def read(cls, options: RunOptions) -> Self:
        load_catalog(options.models)
        ids = {clause.id for clause in all_clauses()} if options.clients or options.waivers else set()
        replayed = StoredRun.open(options.replay) if options.replay else None
        only = names_in(options.only)
        named = _named(resolve_clients(options.clients, ids), only, replayed)
        others = [] if only else [each for each in shipped() if each.name not in {own.name for own in named}]
        selected = [each for each in named if only & {"client", each.clause_id} and not replayed]
        return cls(
            Contracts(named, others),
            sorted(only | {reliance.clause for contract in selected for reliance in contract.relies_on}),
            load_waivers(options.waivers, ids) if options.waivers else [],
            StoredRun.open(options.baseline) if options.baseline else None,
            replayed,
        )

    def require_selection(self) -> list[Clause]:
        """For commands that would find a mistyped `--only` only once they start a run."""
        return select([*all_clauses(), *map(client_clause, self.contracts.named)], self.only)


def _named(given: list[Contract], only: set[str], replayed: StoredRun | None) -> list[Contract]:
    """`--only` can name a client too."""
    every = "client" in only and not given
    known = [*replayed.contracts.named] if replayed else []
    known += shipped() if every or only & {client_id(name) for name in shipped_files()} else []
    named = {each.name: each for each in given}
    for contract in known:
        if every or contract.clause_id in only:
            named.setdefault(contract.name, contract)
    return list(named.values())
