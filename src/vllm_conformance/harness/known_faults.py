"""Recognises the upstream faults of `fixtures/known_faults.yaml`, each by its exact symptom."""

from collections.abc import Callable
from functools import cache
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_conformance.harness.expect import Violation
from vllm_conformance.resources import FIXTURES, SCHEMAS
from vllm_conformance.results.report import KnownFault
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import MASKED, Reply
from vllm_conformance.wire.request import ROUTES
from vllm_conformance.yaml_file import load_yaml

_OLD_DEFAULT_MAX_TOKENS = 16
_FUTURE_RELEASE = Version("9999")


def _alternatives_mislabelled(reply: Reply, violation: Violation, target: Target) -> bool:
    positions = [position for completion in reply.completions for position in completion.positions]
    return all(other.token_id == position.own.token_id for position in positions for other in position.alternatives)


def _cut_at_16(reply: Reply, violation: Violation, target: Target) -> bool:
    endings = {(len(completion.token_ids), completion.finish_reason) for completion in reply.completions}
    return "max_tokens" not in reply.request.params and endings == {(_OLD_DEFAULT_MAX_TOKENS, "length")}


def _choices_lost(reply: Reply, violation: Violation, target: Target) -> bool:
    indexes = set(reply.indexes)
    return 0 < len(indexes) == len(reply.indexes) and indexes < set(range(reply.request.params.get("n", 1)))


def _chosen_ids_cut(reply: Reply, violation: Violation, target: Target) -> bool:
    asked = reply.request.params.get("logprobs")
    return asked is not None and violation.observed == violation.expected[: max(asked, 1)]


def _chosen_ids_ignored(reply: Reply, violation: Violation, target: Target) -> bool:
    return "logprobs" not in reply.request.params and all(each.logprobs is None for each in reply.completions)


def _alternatives_replaced_by_padding(reply: Reply, violation: Violation, target: Target) -> bool:
    positions = [position for completion in reply.completions for position in completion.positions]
    short = [position for position in positions if len(position.alternatives) < reply.request.params["logprobs"]]
    # The padding is token 0 at minus infinity, so it merges with a sampled token 0.
    return bool(short) and all(position.best_first[1:] == [MASKED] or position.own.token_id == 0 for position in short)


def _confined_by_a_neighbour(reply: Reply, violation: Violation, target: Target) -> bool:
    allowed = target.dialect.read(violation.exchanges[-1]).request.params["allowed_token_ids"]
    return set(violation.observed) <= set(allowed)


def _min_tokens_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    params = reply.request.params
    return (
        "max_tokens" not in params
        and params.get("min_tokens", 0) > _OLD_DEFAULT_MAX_TOKENS
        and reply.exchange.status == 400
        and f"max_tokens={_OLD_DEFAULT_MAX_TOKENS}" in reply.exchange.response
    )


def _runs_past_stop_string(reply: Reply, violation: Violation, target: Target) -> bool:
    speculative = not target.has("logit_bias")
    stopped = all(completion.finish_reason == "stop" for completion in reply.completions)
    return speculative and stopped and bool(reply.request.stop_strings) and violation.observed > violation.expected


SYMPTOMS: dict[str, Callable[[Reply, Violation, Target], bool]] = {
    "alternatives-mislabelled": _alternatives_mislabelled,
    "omitted-max-tokens-means-16": _cut_at_16,
    "choices-lost": _choices_lost,
    "chosen-ids-cut": _chosen_ids_cut,
    "chosen-ids-ignored": _chosen_ids_ignored,
    "chosen-ids-spoil-neighbours": _alternatives_replaced_by_padding,
    "allowed-ids-leak": _confined_by_a_neighbour,
    "min-tokens-refused": _min_tokens_refused,
    "speculation-runs-past-stop-string": _runs_past_stop_string,
}


@cache
def catalogue() -> list[dict[str, Any]]:
    faults: list[dict[str, Any]] = load_yaml(FIXTURES / "known_faults.yaml", SCHEMAS / "known-faults.schema.json")
    return faults


def recognise(violation: Violation, target: Target) -> KnownFault | None:
    """A server of unknown release is excused only for faults that no release has fixed."""
    exchange = violation.exchanges[0]
    for fault in catalogue():
        if (
            fault["subject"] == violation.subject
            and ROUTES[exchange.path] in fault["routes"]
            and (target.release or _FUTURE_RELEASE) in SpecifierSet(fault["releases"])
            and SYMPTOMS[fault["id"]](target.dialect.read(exchange), violation, target)
        ):
            return KnownFault(fault["id"], fault["title"], fault["releases"], fault.get("upstream"))
    return None
