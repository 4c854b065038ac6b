"""Whether chat parses tool calls."""

from vllm_conformance.checks.forced_calls import force_calls, script
from vllm_conformance.checks.steering import Steering, UnsteerableError
from vllm_conformance.contract.irrelevant import Irrelevant
from vllm_conformance.contract.target import CHAT_OPENING, Target
from vllm_conformance.servers.catalog import ModelEntry
from vllm_conformance.wire.connection import error_message
from vllm_conformance.wire.server import Server

_NO_PARSER = Irrelevant("the server has no tool parser; start it with --enable-auto-tool-choice and --tool-call-parser")


def probe_tools(server: Server, target: Target, entry: ModelEntry | None) -> Target:
    """Forcing a call takes dozens of steps, so the clauses do that, unless the entry requires a parser that works."""
    if target.dialect.is_megatron:
        return target.lacking({"tool_parser": "Megatron takes no grammar, so no call can be forced"})
    if target.frontend == "rust":
        return target.lacking(
            {"tool_parser": "the Rust frontend puts its own grammar in place of one that forces a call"}
        )
    reason = target.absent.get("chat") or target.absent.get("tokenize") or _no_parser(server, target)
    if not reason and entry and "tool_parser" in entry.requires:
        reason = _reads_no_call(server, target)
    return target.lacking({"tool_parser": reason})


def _no_parser(server: Server, target: Target) -> str | None:
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = server.send_alone(target.chat(CHAT_OPENING).with_params(tools=tools, tool_choice="auto", max_tokens=1))
    said = error_message(reply.exchange.response).lower() if reply.exchange.status != 200 else ""
    return _NO_PARSER if "tool" in said and "pars" in said else None


def _reads_no_call(server: Server, target: Target) -> str | None:
    try:
        force_calls(Steering(server, target), [script(target, [{"x": CHAT_OPENING}])], lambda each: [each.request])
    except UnsteerableError as reason:
        return str(reason)
    return None
