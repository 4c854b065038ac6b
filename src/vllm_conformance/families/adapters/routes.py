"""One request that names an adapter, on every route that the server has."""

from dataclasses import replace

from vllm_conformance.checks.conditions import cold
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.families.adapters.answers import Baselines, expect_known, expect_readable
from vllm_conformance.families.adapters.loading import Served
from vllm_conformance.wire import rendering
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import Request

SUBJECT = "answer under an adapter on this route"


def on_generate(served: Served) -> list[Request]:
    """The case's requests, with the ids that chat makes of their messages."""
    if not served.requests or served.requests[0].route == "generate":
        return served.requests
    base = served.requests[0].with_params(max_tokens=1)
    chats = expect_readable(served, base, served.server.send_alone(cold(base)))
    return [replace(each, route="generate", prompt=chat.prompt_ids) for chat in chats for each in served.requests]


def on_each_route(request: Request, target: Target) -> list[Request]:
    """`request` is for generate. Each of these makes the same tokens from the same prompt."""
    whole = [request]
    whole += [replace(request, route="completions")] if target.has("completions") else []
    whole += [replace(request, route="chat")] if request.messages else []
    streams = [each.streamed(usage=True) for each in whole if target.has("streams")]
    # Each choice of a group is a request of its own in the engine. A greedy group is refused.
    can_group = target.has("n") and target.has("sampling") and request.favoured_ids
    groups = [each.with_params(n=2, temperature=1.0) for each in whole if can_group]
    return list(map(cold, [*whole, *streams, *groups]))


def expect_applied_on_each_route(served: Served, baselines: Baselines, request: Request) -> None:
    requests = on_each_route(request, served.target)
    baselines.expect_own(SUBJECT, zip(requests, served.server.send(requests), strict=True))


def expect_applied_after_render(served: Served, baselines: Baselines, request: Request) -> None:
    """Render's reply is posted to generate as it came, so it has to pass the name on."""
    target = served.target
    whole = [each for each in on_each_route(request, target) if not each.streams and "n" not in each.params]
    for asked in (each for each in whole if each.route != "generate" and target.has("render")):
        rendered = _answer(served, rendering.to_render(asked), request)
        if rendered is None or rendering.problem_in(rendered):
            continue
        name = rendering.generate_body(rendered).get("model")
        if name != request.extra["model"]:
            expect(rendered).equal("model that render passes on", observed=name, expected=request.extra["model"])
            continue
        reply = served.server.send_alone(generate := rendering.to_generate(rendered))
        if baselines.expect_own(SUBJECT, [(generate, reply)], "after render") and reply.only and target.has("derender"):
            _answer(served, rendering.to_derender(reply.document, asked, len(request.prompt)), request)


def expect_known_to_the_other_routes(served: Served, request: Request) -> None:
    """These return no logprobs by token id."""
    target, chat = served.target, replace(request, route="chat")
    if not request.messages:
        return
    if target.has("responses"):
        _answer(served, rendering.to_responses(chat, rendering.RESPONSES), request)
    if target.has("tokenize") and (reply := _answer(served, tokenize := rendering.to_tokenize(chat), request)):
        of_the_base = served.server.send_alone(tokenize)
        observed, expected = (each.document.get("tokens") for each in (reply, of_the_base))
        if observed != expected:
            expect(reply, of_the_base).equal("tokens under an adapter", observed=observed, expected=expected)


def _answer(served: Served, request: Request, like: Request) -> Reply | None:
    reply = served.server.send_alone(named := request.with_extra(model=like.extra["model"]))
    return reply if expect_known(served, named, reply) else None
