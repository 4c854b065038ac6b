"""`client.`: one clause for each contract. The report adds the clauses that a contract relies on."""

from vllm_conformance import Case, Server, expect
from vllm_conformance.judging.clients.contract import Contract
from vllm_conformance.judging.clients.reading import assumption, misreadings


def test_the_clients_own_calls(server: Server, case: Case, contract: Contract) -> None:
    for call, reply in zip(contract.calls, server.send(case), strict=True):
        as_due = reply.exchange.status == call.status
        if expect(reply).that(
            "answer to a valid request", as_due, expected=f"HTTP {call.status}", observed=reply.answer
        ):
            for read in call.reads:
                for wrong in misreadings(read, reply):
                    expect(reply).that(read.field, wrong is None, expected=assumption(read), observed=wrong)
