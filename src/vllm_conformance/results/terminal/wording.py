"""Wording that the summary and the details share."""

from collections.abc import Mapping
from typing import Any

from vllm_conformance.results.answer.unchecked import Unchecked
from vllm_conformance.results.report import Report, Waiver

OPEN = "Could not be checked"
WAIVERS = {
    "applied": "holds until {}",
    "expired": "EXPIRED after {}, so its finding counts",
    "unneeded": "is no longer needed: this run did not find it",
}


def aside(report: Report) -> str:
    return f"Does not concern this {'audit' if report.audit else 'server'}"


def counts(report: Report) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in report.outcomes.most_common())


def waiver(each: Waiver) -> str:
    return f"{each.accepts} {WAIVERS[each.status].format(each.expires)} ({each.reason})"


def unchecked(each: Unchecked) -> str:
    topic = each.topic + " (needed for a pass)" * each.needed
    if each.reason.lower() in each.topic.lower():
        return topic
    return each.reason if topic.lower() in each.reason.lower() else f"{topic}: {each.reason}"


def server(facts: Mapping[str, Any]) -> str:
    if facts.get("frontend") == "megatron":
        return f"Megatron at {facts['url']}, with replies of the shape {facts['dialect']['flavour']}"
    return f"vLLM {facts['version'] or '(no version)'} at {facts['url']}, serving {facts['served_name']}"
