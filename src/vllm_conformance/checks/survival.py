"""Whether a server is still there after a request that may have killed it."""

from vllm_conformance.contract.expect import expect, note
from vllm_conformance.contract.target import Target
from vllm_conformance.errors import ServerLostError
from vllm_conformance.results.report import KILLED_SERVER
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.losses import signs_of, state_after
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server


def harmless(target: Target) -> Request:
    return Request("generate", [target.words[0].id], GREEDY | {"max_tokens": 1})


def expect_alive(
    server: Server,
    target: Target,
    culprit: Reply,
    *beside: Reply,
    may_be_busy: bool = False,
    subject: str = KILLED_SERVER,
) -> bool:
    try:
        afterwards = server.send_alone(harmless(target))
        said = server.connection.key.hidden_in(afterwards.answer)
        ailment = None if afterwards.exchange.status == 200 else f"unable to answer the next one, which got {said}"
    except ServerLostError as error:
        # Other users can fill a healthy server's queue. That ends the run, but it is no fault of a refused request.
        if may_be_busy and server.connection.ask("/health").status == 200:
            raise
        ailment = state_after(str(error)) or str(error)
    if ailment:
        server.killed = True
        server.was_killed(culprit)
        if not server.is_ours:
            note("The server did not survive this clause. It has to be restarted.")
        said = culprit.answer
        where = (signs_of(said) if state_after(said) else f"the request got {said}").removesuffix(".")
        expect(culprit, *beside, where=where).that(subject, False, expected="alive", observed=ailment)
    return ailment is None
