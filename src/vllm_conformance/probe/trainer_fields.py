"""Whether the server has sampling masks, teacher scoring and trace replay. Each probe is one short request."""

from collections.abc import Callable

from vllm_conformance.contract.irrelevant import Irrelevant, irrelevant_if
from vllm_conformance.contract.target import Target
from vllm_conformance.probe.reach import Identity
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.wire import teacher
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.masks import for_a_mask_server, outputs_with_masks
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.traces import TRACE

_NO_MASKS = Irrelevant(
    "no sampling masks are returned; start vLLM with --return-sampling-mask (--variant sampling-mask)"
)
_NO_TRACES = "start vLLM with --enable-trace-replay (--variant trace-replay)"
_NO_TEACHER = "teacher scoring takes model runner V2 (VLLM_USE_V2_MODEL_RUNNER=1)"


def probe_masks(server: Server, identity: Identity, token_id: int) -> dict[str, str]:
    """The absent features. It comes first, since such a server refuses the other probes until they are fitted to it.

    vLLM refuses with a 500 that has no message, so it takes the masks themselves, or the configuration, to tell.
    """
    greedy = Request("generate", [token_id], GREEDY | {"max_tokens": 1})
    configured = identity.setting("model_config", "return_sampling_mask") is True
    reply = server.send_alone(greedy)
    if reply.exchange.status not in (400, 500):
        return {} if configured or _has_masks(reply) else {"sampling_mask": _NO_MASKS}
    if not (configured or _has_masks(server.send_alone(for_a_mask_server(greedy)))):
        return {"sampling_mask": _NO_MASKS}
    earlier = server.precaution
    server.precaution = lambda request: for_a_mask_server(earlier(request))
    return {
        "greedy": "with --return-sampling-mask, the server refuses temperature 0",
        "unfiltered": "with --return-sampling-mask, the server refuses a request without top_k",
    }


def _has_masks(reply: Reply) -> bool:
    """No dialect is known yet, and every one reads a reply without logprobs."""
    return reply.readable and any(masks for _, masks in outputs_with_masks(reply))


def probe_teacher_and_traces(server: Server, identity: Identity, target: Target) -> Target:
    request = Request("generate", target.text_ids[:2], GREEDY | {"max_tokens": 2})
    if target.is_before("0.32"):
        same_ids = Irrelevant("before 0.32, teacher scoring takes the same ids at every position")
        target = target.lacking({"teacher_rows": same_ids})
    return target.lacking(
        {
            "teacher_scoring": _no_teacher(server, target, request),
            "trace_replay": _no_traces(server, identity, target, request),
        }
    )


def _no_teacher(server: Server, target: Target, request: Request) -> str | None:
    if target.is_before("0.31"):
        return Irrelevant("teacher scoring takes vLLM 0.31")
    if reason := target.absent.get("prompt_logprobs"):  # It computes the same logits.
        return reason
    row = request.prompt[1:]
    reply = server.send_alone(request.with_params(**{teacher.ROWS: [row] if target.has("teacher_rows") else row}))
    return _why_absent(server, target, reply, _NO_TEACHER, lambda: reply.document.get(teacher.SCORES) is not None)


def _no_traces(server: Server, identity: Identity, target: Target, request: Request) -> str | None:
    if target.is_before("0.29"):
        return Irrelevant("trace replay takes vLLM 0.29")
    if identity.setting("model_config", "enable_trace_replay") is False:
        return Irrelevant(f"trace replay is off; {_NO_TRACES}")
    if target.has("speculation"):
        return Irrelevant("vLLM replays no trace under speculative decoding")
    trace = [word.id for word in target.words[:2]]
    reply = server.send_alone(request.with_params(**{TRACE: trace}))
    return _why_absent(server, target, reply, _NO_TRACES, lambda: bool(reply.only and reply.only.token_ids == trace))


def _why_absent(server: Server, target: Target, reply: Reply, advice: str, works: Callable[[], bool]) -> str | None:
    """A release that has the field refuses it when it cannot serve it. If it says 200, it is held to the clauses."""
    if reply.exchange.status != 200:
        said = server.connection.key.hidden_in(reply.answer)
        return irrelevant_if(reply.exchange.status == 400, f"{advice}; the server answers {said}")
    if works() or (target.release and target.frontend == "python"):
        return None
    return "the server ignores the field; only vLLM's Python frontend is known to have it"
