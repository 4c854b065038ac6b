"""What to do about one fault."""

from collections.abc import Sequence

from vllm_conformance.results.audit.advice import advice as for_an_audit
from vllm_conformance.results.report import LOST_SERVER, Breach, Finding, KnownFault, Report, is_client

_DEFAULTS = (
    "vLLM takes a setting that a request omits from the model's generation_config.json. Start it with "
    "--generation-config vllm, and check that no proxy or plugin adds one."
)
_BY_CAUSE = {
    "logprobs-mode": "Look for a proxy, a plugin or a patch that changes the temperature, scales the logprobs, or "
    "returns another kind than --logprobs-mode says.",
    "shifted": "Check the code between the engine and the reply that slices or joins logprobs: a proxy, a router, a "
    "plugin or a patch.",
    "other-weights": "Check that --model names the checkpoint that the server has loaded, that the last weight update "
    "reached it, and whether it is quantised.",
    "hidden-filter": _DEFAULTS,
    "hidden-penalty": _DEFAULTS,
    "ignored-filter": "Check that sampling parameters reach vLLM through every proxy and router.",
    "late-positions": "Look for what changes at that position: RoPE scaling, a sliding window, chunked prefill or a "
    "preemption. Shorter rollouts are not affected.",
    "offset": "Check for a plugin, a patch or a proxy that adds to the logprobs or normalises them anew.",
    "placeholder": "Check for a proxy or a patch that fills in logprobs which the engine did not return.",
    "routing": "Do not replay this server's routed_experts in a trainer until that is fixed.",
}
_UNKNOWN = (
    "This is not a known fault of vLLM. Look first at what you added (a proxy, a plugin, a patch or a server flag), "
    "and otherwise report it upstream with the failing request."
)
_LOST = "Read the server's log. A restart or a lack of memory looks the same from here as a crash."


def advice(findings: Sequence[Finding], breaches: Sequence[tuple[str, Breach]], report: Report) -> str:
    """`findings` and `breaches` are those of one fault, the clearest first."""
    finding = next((each for each in findings if not is_client(each.clause)), None)
    if finding is None:
        return _for_a_client(*breaches[0]) if breaches else _UNKNOWN
    if report.audit:
        return for_an_audit(finding)
    if finding.known_fault:
        return _for_a_known_fault(finding.known_fault)
    return _LOST if finding.subject == LOST_SERVER else _BY_CAUSE.get(finding.cause or "", _UNKNOWN)


def _for_a_known_fault(fault: KnownFault) -> str:
    outlook = fault.outlook or f"It is a known fault of vLLM {fault.releases}."
    return " ".join(filter(None, [fault.workaround, outlook]))


def _for_a_client(client: str, breach: Breach) -> str:
    if breach.remedy:
        return breach.remedy
    if breach.field:
        return f"Change how {client} reads `{breach.field}`, or use a vLLM that answers as it expects."
    return f"Change that request in {client}, or use a server that answers it as {client} expects."
