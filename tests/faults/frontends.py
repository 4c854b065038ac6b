"""Faults of a frontend. For a router's, the proxy stands before the real vllm-router."""

from proxy import Raw

from faults.registry import breaks


@breaks("shape.parameter-forms", kind=9)
def top_k_is_unsigned(call):
    return Raw(400) if call.params.get("top_k", 0) < 0 else None


@breaks("isolation.session-affinity", kind=13, server="router")
def session_header_dropped(call):
    del call.headers["x-session-id"]


@breaks("shape.router-fields", kind=1, server="router")
def stop_reason_not_in_the_routers_types(call):
    for choice in call.choices:
        choice.pop("stop_reason", None)


@breaks("shape.router-fields", kind=9, server="router")
def stop_string_never_included(call):
    call.params.pop("include_stop_str_in_output", None)


@breaks("shape.router-parameters", kind=9, server="router")
def cache_salt_dropped_on_chat(call):
    if call.route == "chat":
        call.body.pop("cache_salt", None)
