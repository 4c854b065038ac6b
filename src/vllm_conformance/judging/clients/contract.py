"""A client's contract, and the files that hold one."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from hypothesis.strategies import just

from vllm_conformance.contract.clause import Clause, Phase
from vllm_conformance.contract.consequences import client_effect
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.judging.clients.body import check_placeholders, filled, settle_body
from vllm_conformance.judging.clients.chunks import Chunks
from vllm_conformance.judging.clients.fits import settle_fits
from vllm_conformance.judging.clients.references import (
    UnusableError,
    check_references,
    is_join,
    reference_of,
    references_in,
)
from vllm_conformance.judging.known_faults import faults
from vllm_conformance.resources import FIXTURES, SCHEMAS
from vllm_conformance.results.harm import Harm
from vllm_conformance.results.report import GUARDS as GUARDS
from vllm_conformance.results.report import Breaks, client_id
from vllm_conformance.wire.address import API_KEY_VARIABLE
from vllm_conformance.wire.exchange import NO_SECOND_TRY
from vllm_conformance.wire.request import ROUTES, Request
from vllm_conformance.yaml_document import Document, Location
from vllm_conformance.yaml_file import did_you_mean, read_document, require_finite

CALL_HEADER = "x-conformance-call"
"""Ties a recorded exchange to the call that it was made from."""

_SECRET_HEADER = re.compile("auth|cookie|key|token|secret", re.IGNORECASE)
_PROMPTS = ("token_ids", "prompt", "messages")
_NEEDS: dict[str, tuple[Feature, ...]] = {
    "/inference/v1/generate": ("generate",),
    "/v1/chat/completions": ("chat",),
    "/v1/completions": ("completions",),
    "/v1/chat/completions/render": ("render", "chat"),
    "/tokenize": ("tokenize",),
}


@dataclass(frozen=True)
class Read:
    field: str
    breaks: Breaks
    effect: str
    fits: dict[str, Any] | None = None
    one_per: Literal["token", "prompt_token", "sample"] | None = None
    names_token: str | None = None
    chunks: Chunks | None = None
    """Of a stream. Without it the field is read from what they add up to."""


@dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    status: int = 200
    reads: list[Read] = field(default_factory=list)
    name: str = ""
    optional: bool = False
    sources: dict[str, str] = field(default_factory=dict)
    """The mark of each call that its body takes from, by name. No file gives it: it is set on loading."""

    @property
    def mark(self) -> str:
        sent = json.dumps([self.path, self.body, self.headers, *sorted(self.sources.values())], sort_keys=True)
        return hashlib.sha256(sent.encode()).hexdigest()[:12]

    @property
    def streams(self) -> bool:
        return self.path in ROUTES and self.status == 200 and (self.body or {}).get("stream") is True

    def why_left_out(self, target: Target) -> str | None:
        """An optional call is not made on a server that lacks its route, or streams."""
        needs = [*_NEEDS.get(self.path, ()), *["streams"] * self.streams] if self.optional else []
        return next((target.absent[need] for need in needs if need in target.absent), None)

    def request(self, target: Target, earlier: Mapping[str, Any] = {}) -> Request:
        """`earlier` has the replies of its `sources`. Raises `UnusableError` if they make no request."""
        headers: dict[str, str | None] = {**self.headers, CALL_HEADER: self.mark}
        if self.body is None:
            return replace(Request.to(self.path, method="GET"), headers=headers)
        body = {"model": target.served_name} | filled(self.body, target, earlier)
        for name in _mistyped(self.path, body):
            for reference in references_in(self.body[name]):
                raise UnusableError(reference, f"{name} would be {json.dumps(body[name]):.80}")
        return replace(Request.verbatim(self.path, body), headers=headers | (NO_SECOND_TRY if self.streams else {}))


@dataclass(frozen=True)
class Reliance:
    clause: str
    breaks: Breaks
    effect: str
    optional: bool = False
    unless: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Contract:
    name: str
    version: str
    calls: list[Call]
    relies_on: list[Reliance] = field(default_factory=list)
    logprobs_mode: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def clause_id(self) -> str:
        return client_id(self.name)

    def opening_calls(self, target: Target) -> list[Call]:
        """Those that wait for no reply."""
        return [call for call in self.calls if not (call.sources or call.why_left_out(target))]


def shipped_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted((FIXTURES / "clients").glob("*.yaml"))}


@cache
def shipped() -> list[Contract]:
    return [load_contract(path) for path in shipped_files().values()]


def contract_file(name: str) -> Path:
    return shipped_files().get(name.strip().lower().replace("_", "-").replace(" ", "-"), Path(name))


def resolve_clients(names: Sequence[str], clause_ids: Collection[str]) -> list[Contract]:
    require_relied_on(files := read_clients(names), clause_ids)
    return list(files.values())


def read_clients(names: Sequence[str]) -> dict[Path, Contract]:
    """Each is a shipped client's name, in any letter case, or a file."""
    contracts: dict[str, tuple[Path, Contract]] = {}
    for name in names:
        path = contract_file(name)
        if not (path.exists() or path.suffix or "/" in name):
            raise ConformanceError(f"--client {name!r} is no file, and none of: {', '.join(shipped_files())}.")
        contract = load_contract(path)
        if contracts.setdefault(contract.name, (path, contract))[1] != contract:
            raise ConformanceError(f"{path}: another --client is also named {contract.name}.")
    return dict(contracts.values())


def require_relied_on(files: Mapping[Path, Contract], clause_ids: Collection[str]) -> None:
    for path, contract in files.items():
        for unknown in (each.clause for each in contract.relies_on if each.clause not in clause_ids):
            raise ConformanceError(
                f"{path}: relies_on: {unknown!r} is no clause. `vllm-conformance clauses` lists them; "
                "one of your own needs its --suite."
            )


def load_contract(path: Path) -> Contract:
    document = read_document(path, SCHEMAS / "client.schema.json")
    notes = [note for nth in range(len(document.content["calls"])) for note in _settle_call(document, ("calls", nth))]
    require_finite(document)
    contract = msgspec.convert(document.content, Contract, strict=False)  # JSON Schema counts 200.0 as an integer.
    calls: list[Call] = []
    for nth, call in enumerate(contract.calls):
        if problem := _problem(call):
            raise document.error(("calls", nth), problem)
        names = {reference.call for reference in references_in(call.body)}
        calls.append(replace(call, sources={each.name: each.mark for each in calls if each.name in names}))
    relies_on = [
        replace(each, clause=each.clause.strip().lower(), unless=[fault.strip().lower() for fault in each.unless])
        for each in contract.relies_on
    ]
    for nth, reliance in enumerate(relies_on):
        for problem in filter(None, map(unknown_fault, reliance.unless)):
            raise document.error(("relies_on", nth, "unless"), problem)
    return replace(contract, name=contract.name.lower(), calls=calls, relies_on=relies_on, notes=contract.notes + notes)


def unknown_fault(name: str) -> str | None:
    """What to tell a user whose file names it, unless it is a known fault."""
    if name in faults():
        return None
    meant = did_you_mean(name, faults())
    return f"{name!r} is no known fault." + (f" Did you mean {meant}?" if meant else "")


def _settle_call(document: Document, location: Location) -> Iterator[str]:
    """Reads and checks the parts that the file's schema leaves open. Yields notes for the report."""
    call = document[location]
    check_references(document, int(location[-1]))
    yield from check_placeholders(document, location)
    if "headers" in call:
        document.require_distinct((*location, "headers"))
    if "body" in call:
        yield from settle_body(document, (*location, "body"), is_refused=call.get("status", 200) >= 400)
    for nth, read in enumerate(call.get("reads", ())):
        if read.get("fits"):
            yield from settle_fits(document, (*location, "reads", nth, "fits"), is_list="one_per" in read)


def _problem(call: Call) -> str | None:
    body = call.body or {}
    if secret := next((name for name in call.headers if _SECRET_HEADER.search(name)), None):
        return f"remove the header {secret}, which reports would show. The key is read from {API_KEY_VARIABLE}."
    mistyped = [name for name in _mistyped(call.path, body) if not (reference_of(body[name]) or is_join(body[name]))]
    if any(name in _PROMPTS for name in mistyped):
        return "its prompt must be a list or a text."
    if call.path in ROUTES and (mistyped or not call.body or is_join(body.get("sampling_params"))):
        return f"{call.path} needs a `body`, and its `sampling_params` must be a mapping."
    # Render answers at once, and only hands `stream` on.
    if body.get("stream") and call.status == 200 and not (call.streams or call.path.endswith("/render")):
        return f"a streamed call needs `stream: true`, and one of the paths {', '.join(ROUTES)}."
    for read in call.reads:
        if read.chunks and not call.streams:
            return f"{read.field} is read from `chunks`, but the call gets no stream. That takes `stream: true`."
        if (read.one_per == "token" or read.names_token) and not read.field.startswith("choices[]."):
            return f"{read.field} is compared with a choice's tokens, so it must start with `choices[].`"
        if read.names_token and read.field.count("[]") != 2:
            return f"`names_token` needs a field with one value for each token of each choice, not {read.field}."
    return None


def _mistyped(path: str, body: Mapping[str, Any]) -> list[str]:
    """The fields of which no request to a generating route can be made."""
    kinds = {"sampling_params": (dict,), **dict.fromkeys(_PROMPTS, (list, str))} if path in ROUTES else {}
    return [name for name, kind in kinds.items() if name in body and not isinstance(body[name], kind)]


def client_clause(contract: Contract, named: bool = True) -> Clause:
    """One that was not named is traffic, which lets the report say how it fares."""
    params = (Request.from_body(call.path, call.body or {}).params for call in contract.calls)
    reads = [read for call in contract.calls for read in call.reads]
    by_field: dict[str, tuple[Harm, str]] = {}
    for read in sorted(reads, key=lambda each: each.breaks == "silent"):  # Of two reads of a field the graver is last.
        harm: Harm = "silent" if read.breaks == "silent" else "loud"
        by_field[read.field] = harm, f"{client_effect(contract.name, harm)} when it reads `{read.field}`"
    return Clause(
        contract.clause_id,
        f"What {contract.name} ({contract.version}) sends is answered, and what it reads and assumes holds.",
        Phase.QUIET,
        lambda target: just([call.request(target) for call in contract.opening_calls(target)]),
        tokens=0,
        needs=("prompt_logprobs",) if any("prompt_logprobs" in each for each in params) else (),
        private=True,
        judges=named,
        harm="silent",  # Until it is broken, when it gets that of its worst breach.
        effect=f"{contract.name} crashes or goes on with wrong data",
        harm_by_subject=by_field,
    )
