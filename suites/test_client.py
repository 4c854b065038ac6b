"""`client.`: one clause for each contract. The report adds the clauses that a contract relies on."""

from vllm_conformance import Case, Reply, Server, Target, expect
from vllm_conformance.judging.clients.chunks import WHOLE_STREAM, flaw, whole
from vllm_conformance.judging.clients.contract import Call, Contract
from vllm_conformance.judging.clients.reading import demand, is_declined, misreadings
from vllm_conformance.judging.clients.references import UnusableError


def test_the_clients_own_calls(server: Server, target: Target, case: Case, contract: Contract) -> None:
    opening = zip(contract.opening_calls(target), server.send(case), strict=True)
    sound = {call.name: reply for call, reply in opening if _is_sound(call, reply)}
    for call in contract.calls:
        # A call after one that broke would only show the same fault again.
        if not call.sources or call.sources.keys() - sound.keys() or call.why_left_out(target):
            continue
        try:
            request = call.request(target, {name: whole(sound[name]) for name in call.sources})
        except UnusableError as error:
            source = error.reference
            expect(sound[source.call]).that(source.as_read, False, expected=error.assumption, observed=error.observed)
        else:
            if _is_sound(call, reply := server.send_alone(request)):
                sound[call.name] = reply


def _is_sound(call: Call, reply: Reply) -> bool:
    if is_declined(call, reply):
        return False
    check = expect(reply)
    if call.streams and (cut := flaw(reply)):
        return check.that("end of the stream", False, expected=WHOLE_STREAM, observed=cut)
    as_due = reply.exchange.status == call.status
    if not check.that("answer to a valid request", as_due, expected=f"HTTP {call.status}", observed=reply.answer):
        return False
    held = [
        check.that(read.field, wrong is None, expected=demand(read), observed=wrong)
        for read in call.reads
        for wrong in misreadings(read, reply)
    ]
    return all(held)
