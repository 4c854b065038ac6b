"""What one finding does to a user. That is what its clause says, except where a check has a meaning of its own."""

import re
from dataclasses import replace
from typing import NamedTuple

from vllm_conformance.contract.clause import Clause
from vllm_conformance.results.harm import Harm
from vllm_conformance.results.report import KILLED_SERVER, LOST_SERVER, Finding
from vllm_conformance.wire.schemas import is_cosmetic

MALFORMED = "reply"
"""The subject of a reply that breaks its schema. The finding's `where` ends with the field's path."""
_NOT_REFUSED = "answer to an invalid request"


class Consequence(NamedTuple):
    harm: Harm | None
    effect: str | None


_WRONG_CHOICES = Consequence("silent", "replies lack some of their choices, or number them wrongly")
SHARED_CHECKS = {
    "answer to a valid request": Consequence("loud", "valid requests are refused or fail"),
    "answer to a risky request": Consequence("loud", "a request at the limits gets a server error or never ends"),
    "answer to a request that names an adapter": Consequence("loud", "a route refuses the name of a loaded adapter"),
    "answer to an update": Consequence("loud", "valid weight updates are refused or fail"),
    "answer around an update": Consequence("loud", "requests fail or lack their logprobs around a weight update"),
    "error event in a valid stream": Consequence("loud", "valid streams break off with an error"),
    "healthy server after a refused update": Consequence("loud", "a refused weight update kills the server"),
    KILLED_SERVER: Consequence("loud", "a single request kills the server"),
    LOST_SERVER: Consequence("loud", "the server dies or hangs while it has only valid requests"),
    "effect of a weight reload": Consequence("silent", "a weight reload is accepted but changes nothing"),
    "effect of a weight transfer": Consequence("silent", "a weight transfer is accepted but changes nothing"),
    "choice indexes": _WRONG_CHOICES,
    "streamed choices": _WRONG_CHOICES,
    "ids that have a logprob": Consequence("silent", "tokens lack their logprob, or have another token's"),
    "finish reason": Consequence("silent", "outputs have a finish reason that does not fit their tokens"),
    "end of the output": Consequence("silent", "outputs end at the wrong token, or with the wrong finish reason"),
    "KL from the reference": Consequence("silent", "logprobs are further from transformers' than `--max-kl` allows"),
    "error body": Consequence("cosmetic", "refusals come without the usual JSON error object"),
    "is_sleeping": Consequence("cosmetic", "`/is_sleeping` gives the wrong answer"),
}
"""By subject, the checks that several clauses make on the way. A refusal is loud, whatever the clause was after."""


def with_harm(finding: Finding, clause: Clause) -> Finding:
    harm, effect = _consequence(finding, clause)
    return replace(finding, harm=harm, effect=effect)


def _consequence(finding: Finding, clause: Clause) -> Consequence:
    subject, stated = finding.subject, Consequence(clause.harm, clause.effect)
    if finding.known_fault:
        return Consequence(finding.known_fault.harm, finding.known_fault.title)
    if clause.is_ours and subject == _NOT_REFUSED and not finding.observed.startswith("HTTP 2"):
        return Consequence("loud", "an invalid request gets a server error or no answer, instead of a refusal")
    if subject in clause.harm_by_subject:
        return Consequence(*clause.harm_by_subject[subject])
    if subject == KILLED_SERVER and clause.harm == "loud" and clause.effect:  # It says which request kills.
        return stated
    if clause.is_ours and subject == MALFORMED and clause.family != "render":
        return _of_a_malformed_reply(finding)
    # A user's own clause may mean something else by a plain subject, but a refusal or a death is what it is.
    shared = SHARED_CHECKS.get(subject)
    return shared if shared and (clause.is_ours or shared.harm == "loud") else stated


def client_effect(name: str, harm: Harm) -> str:
    return f"{name} crashes" if harm == "loud" else f"{name} goes on with wrong data"


def field_at(where: str) -> str:
    return where.rpartition(", ")[2]


def _of_a_malformed_reply(finding: Finding) -> Consequence:
    path = field_at(finding.where)
    if path == "the body":
        if finding.observed.startswith("invalid "):
            return Consequence("loud", "replies are not valid JSON")
        return Consequence("silent", "replies hold values that strict JSON forbids, such as NaN")  # Python takes them.
    if not re.fullmatch(r"[a-z][\w.\[\]]{0,80}", path):  # A server chooses some of the keys.
        return Consequence("silent", "replies have missing or malformed fields")
    name = re.sub(r"\[\d+\]", "[]", path).removesuffix("[]")
    # The status is 200, so whether a client raises is up to the client.
    return Consequence("cosmetic" if is_cosmetic(path) else "silent", f"`{name}` is missing or malformed in replies")
