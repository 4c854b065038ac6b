"""Every frontend takes the same requests, and a router changes nothing but where they run."""

from vllm_conformance import Case, Server, Target, clause, expect, expect_accepted
from vllm_conformance.families.frontends import forms, routers
from vllm_conformance.families.frontends.routers import (
    each_spoilt,
    field_names,
    open_sessions,
    send_routed_and_direct,
    send_traced,
    settled_values,
)

_OTHER_POLICY = "the router's --policy is not consistent_hash, or something before it drops the header"


@clause(
    "shape.parameter-forms",
    cases=forms.awkward_forms,
    private=True,
    harm="loud",
    effect="`top_k: -1` or `logit_bias` is refused in the form that trainers send",
)
def test_parameters_as_trainers_write_them(server: Server, case: Case) -> None:
    """`top_k: -1` is accepted. So is `logit_bias` with its ids as strings, unless speculative decoding rules out
    `logit_bias`."""
    for reply in server.send(case):
        if "logit_bias" not in reply.request.params or "speculative" not in reply.answer.lower():
            expect_accepted(reply)


@clause(
    "isolation.session-affinity",
    cases=routers.conversation,
    tokens=100,
    needs=["workers"],
    quiet=True,
    harm="cosmetic",
    effect="turns of one session move between workers, and so lose their prefix cache",
)
def test_a_session_stays_on_its_worker(server: Server, target: Target, case: Case) -> None:
    """Every turn with one `x-session-id` runs on the same worker, while another session runs on another."""
    sessions = open_sessions(server, target, case[0])
    for session, opening, home in sessions:
        for turn in case[1:]:
            reply, worker = send_traced(server, target, turn, session)
            # Staying shows nothing if every session goes to one worker, but moving does.
            if worker and (len(sessions) > 1 or worker != home):
                expect(reply, opening, cause=_OTHER_POLICY).equal("worker", observed=worker, expected=home)


@clause(
    "shape.router-fields",
    cases=routers.forced_with_every_field,
    tokens=100,
    needs=["workers"],
    harm="silent",
    effect="the router drops or changes fields of its workers' replies",
)
def test_a_reply_loses_no_field(server: Server, target: Target, case: Case) -> None:
    """A reply through the router has every field that the worker's direct reply has, with the same tokens, text, finish
    reason and usage."""
    for routed, direct in send_routed_and_direct(server, target, case):
        if routed.exchange.status == direct.exchange.status == 200:
            lost = sorted(field_names(direct) - field_names(routed))
            if expect(routed, direct).equal("fields lost in the router", observed=lost, expected=[]):
                values = settled_values(routed)
                for name, value in settled_values(direct).items():
                    expect(routed, direct, where=name).equal("routed value", observed=values[name], expected=value)


@clause(
    "shape.router-parameters",
    cases=routers.with_every_parameter,
    needs=["workers"],
    private=True,
    harm="silent",
    effect="the router drops parameters before a request reaches the worker",
)
def test_a_request_loses_no_parameter(server: Server, target: Target, case: Case) -> None:
    """The router passes on every parameter. To show that, each is sent with a value of the wrong type: what a worker
    refuses must be refused through the router too."""
    names, requests = zip(*each_spoilt(case), strict=True)
    for name, (routed, direct) in zip(names, send_routed_and_direct(server, target, requests), strict=True):
        if direct.exchange.status == 400:
            expect(routed, direct).that(
                f"{name} through the router", routed.exchange.status != 200, expected="refused", observed=routed.answer
            )
