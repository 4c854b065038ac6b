"""The files that a run's options name. All are read before anything is installed or sent."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from vllm_conformance.auditing.clauses import INSPECTORS
from vllm_conformance.contract.clause import Clause, names_in, select
from vllm_conformance.errors import ConformanceError
from vllm_conformance.families.own_traffic import CLAUSE as OWN_TRAFFIC
from vllm_conformance.judging.clients.contract import (
    Contract,
    client_clause,
    read_clients,
    require_relied_on,
    shipped,
    shipped_files,
)
from vllm_conformance.judging.stored_run import Contracts, StoredRun
from vllm_conformance.judging.waivers import read_waivers, require_waivable
from vllm_conformance.options import RunOptions
from vllm_conformance.results.report import Waiver, client_id
from vllm_conformance.runner.own_traffic import OwnTraffic
from vllm_conformance.runner.recall import has_own_traffic
from vllm_conformance.runner.suites import Suite, all_clauses, load_suites
from vllm_conformance.servers.catalog import load_catalog


@dataclass(frozen=True)
class Inputs:
    contracts: Contracts = field(default_factory=lambda: Contracts([], []))
    only: list[str] = field(default_factory=list)
    """With the clauses that the named clients rely on."""
    waivers: list[Waiver] = field(default_factory=list)
    baseline: StoredRun | None = None
    replayed: StoredRun | None = None
    suites: list[Suite] = field(default_factory=list)
    client_files: dict[Path, Contract] = field(default_factory=dict)
    own_traffic: OwnTraffic | None = None
    wants_every_rule: bool = False
    """The user's own traffic was asked for, and so every rule judges it, selected or not."""

    @classmethod
    def read(cls, options: RunOptions) -> Self:
        """For commands whose runs will each read the files again."""
        if options.prompts and options.prompts.exists() and not options.prompts.is_file():
            raise ConformanceError(f"--prompts must be a regular file here, since every run reads {options.prompts}.")
        (inputs := cls.read_unchecked(options)).require_known(options)
        return inputs

    @classmethod
    def read_unchecked(cls, options: RunOptions) -> Self:
        """For pytest, which needs the contracts before it can say what other clauses it has collected."""
        load_catalog(options.models)
        suites = load_suites(options.suites)
        replayed = StoredRun.open_live(options.replay, "replay") if options.replay else None
        only, client_files = names_in(options.only), read_clients(options.clients)
        named = _named(list(client_files.values()), only, replayed)
        others = [] if only else [each for each in shipped() if each.name not in {own.name for own in named}]
        inputs = cls(
            Contracts(named, others),
            [],
            read_waivers(options.waivers) if options.waivers else [],
            StoredRun.open_live(options.baseline, "--baseline of a live run") if options.baseline else None,
            replayed,
            suites,
            client_files,
            own_traffic := OwnTraffic.read(options),
            wants_every_rule=(own_traffic is not None or has_own_traffic(replayed))
            and (not only or not only.isdisjoint([OWN_TRAFFIC, "rollout"])),
        )
        return replace(inputs, only=sorted(only | inputs.relied_on)) if only else inputs

    @property
    def relied_on(self) -> set[str]:
        """The clauses that run for the sake of the named clients, or of the user's own traffic. A replay takes only
        those that broke the client."""
        named = [] if self.replayed else self.contracts.named
        for_clients = {reliance.clause for contract in named for reliance in contract.relies_on}
        return for_clients | ({OWN_TRAFFIC} if self.own_traffic else set())

    def require_known(self, options: RunOptions, collected: Iterable[Clause] = ()) -> None:
        """Every clause that a contract or a waiver names must exist."""
        if options.clients or options.waivers:
            ids = {
                clause.id
                for clause in (*all_clauses(self.suites), *collected)
                if clause.judges and clause.family != "client"
            }
            require_relied_on(self.client_files, ids)
            if options.waivers:
                ids |= {*(each.clause_id for each in self.contracts.named), *(each.id for each in INSPECTORS)}
                require_waivable(options.waivers, self.waivers, ids)

    def require_selection(self) -> list[Clause]:
        """For commands that would find a mistyped `--only` only once they start a run."""
        return select([*all_clauses(self.suites), *map(client_clause, self.contracts.named)], self.only)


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
