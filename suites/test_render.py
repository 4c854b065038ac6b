"""`render.`: every route turns one input into the same token ids, and chat can be taken apart into its three steps."""

from dataclasses import replace

from vllm_conformance import Case, Server, Target, clause, expect, expect_same_answers
from vllm_conformance.checks.template import ChatTemplate, default_arguments
from vllm_conformance.families.render import conversations
from vllm_conformance.families.render.prompts import (
    as_completions,
    ask,
    cut,
    expect_ids,
    expect_params_kept,
    expect_same_from_responses,
    expect_same_from_tokenize,
    expect_same_ids,
    expect_template_refused_or_used,
    expect_well_formed,
    fits,
    offered,
    prompts_of,
    refused,
    rendered_for_generate,
    said_in,
    to_plainest_route,
    to_responses,
    usable,
)
from vllm_conformance.wire.rendering import (
    RESPONSES_RENDER,
    as_text,
    prompt_ids_in,
    to_derender,
    to_pooling,
    to_render,
    to_render_server,
    to_tokenize,
)

OWN_TEMPLATE = "a server started with its own --chat-template or --default-chat-template-kwargs also differs"


@clause(
    "render.schema",
    cases=conversations.short,
    needs=["chat", "render"],
    private=True,
    uses_generate=False,
    harm="loud",
    effect="render, derender or `/tokenize` returns a malformed reply",
)
def test_replies_fit_their_schemas(server: Server, target: Target, case: Case) -> None:
    """Render answers with a valid generate request, derender with a valid chat or completions reply, and `/tokenize`
    with token ids."""
    generated = {
        "request_id": "r",
        "choices": [{"index": 0, "token_ids": target.text_ids[:3], "finish_reason": "length"}],
    }
    for chat in case:
        both = [chat, as_text(chat)]
        requests = [*map(to_render, both), *to_responses(chat, RESPONSES_RENDER, target)]
        requests += [to_tokenize(each) for each in both if target.has("tokenize")]
        requests += [to_derender(generated, each, 1) for each in both if target.has("derender")]
        for reply in filter(offered, server.send(requests)):
            expect_well_formed(reply)


@clause(
    "render.template",
    cases=conversations.of_every_kind,
    tokens=60,
    needs=["chat", "chat_template", "tokenize"],
    private=True,
    uses_generate=False,
    harm="silent",
    effect="prompts have other token ids than the model's chat template gives",
)
def test_ids_are_the_chat_templates(server: Server, target: Target, case: Case) -> None:
    """A conversation renders to the ids that transformers gets from the model's chat template."""
    template = ChatTemplate(target)
    for chat, reply in zip(case, ask(server, [to_plainest_route(each, target) for each in case]), strict=True):
        prompts = template.prompts(chat, default_arguments(reply))
        if prompts and fits(prompts[0], target) and usable(reply):
            ids = next((each for each in prompts if each == prompt_ids_in(reply)), prompts[0])
            expect_ids(reply, ids, cause=OWN_TEMPLATE)


@clause(
    "render.routes-agree",
    cases=conversations.with_either_reasoning_key,
    tokens=80,
    needs=["chat", "render", "tokenize"],
    private=True,
    uses_generate=False,
    harm="silent",
    effect="render and `/tokenize` routes give different token ids for the same input",
)
def test_routes_that_only_render_agree(server: Server, target: Target, case: Case) -> None:
    """`/tokenize` and the render routes of chat, responses and completions give the same ids for the same input."""
    for prompt in prompts_of(server, target, [*case, *map(as_text, case[:2])]):
        expect_same_from_tokenize(server, prompt)
        if prompt.conversation.route == "chat":
            expect_same_ids(server, prompt, to_responses(prompt.conversation, RESPONSES_RENDER, target))


@clause(
    "render.served-prompt",
    cases=conversations.few,
    tokens=30,
    needs=["chat", "tokenize"],
    private=True,
    uses_generate=False,
    harm="silent",
    effect="the model gets a different prompt than render or `/tokenize` shows",
)
def test_the_model_gets_the_rendered_prompt(server: Server, target: Target, case: Case) -> None:
    """Chat, completions, responses and, where the model has it, pooling give the model the ids that render and
    `/tokenize` show."""
    for prompt in prompts_of(server, target, case)[:2]:
        expect_same_ids(server, prompt, [prompt.conversation])
        expect_same_from_responses(server, prompt, target)
    for prompt in prompts_of(server, target, [as_text(case[-1])] * target.has("completions")):
        expect_same_ids(server, prompt, [prompt.conversation])
    for prompt in prompts_of(server, target, case[-1:] * target.has("pooling")):
        expect_same_ids(server, prompt, [to_pooling(prompt.conversation)])


@clause(
    "render.server",
    cases=conversations.with_either_reasoning_key,
    tokens=60,
    needs=["chat", "render_server", "render"],
    private=True,
    uses_generate=False,
    harm="silent",
    effect="the render server gives different token ids than the full server",
)
def test_the_render_server_agrees(server: Server, target: Target, case: Case) -> None:
    """A `vllm launch render` server, which has no engine and needs no GPU, gives the same ids as the full server."""
    assert target.render_url
    for prompt in prompts_of(server, target, case):
        expect_same_ids(server, prompt, [to_render_server(prompt.conversation, target.render_url)])


@clause(
    "render.truncation",
    cases=conversations.truncated,
    tokens=30,
    needs=["chat", "tokenize"],
    private=True,
    uses_generate=False,
    harm="silent",
    effect="`truncate_prompt_tokens` keeps the wrong part of the prompt",
)
def test_truncation(server: Server, target: Target, case: Case) -> None:
    """`truncate_prompt_tokens: k` keeps the prompt's last k ids or, with `truncation_side: right`, its first k."""
    whole = case[0].with_params(truncate_prompt_tokens=None, truncation_side=None)
    for prompt in prompts_of(server, target, [whole, as_text(whole)]):
        cuts = case if prompt.conversation.route == "chat" else [as_text(each) for each in case]
        for each in cuts if target.has("render") else ():
            expect_ids(server.send_alone(to_render(each)), cut(prompt.ids, each), prompt.reply)
        if cuts is case or target.has("completions"):
            expect_ids(server.send_alone(cuts[0]), cut(prompt.ids, cuts[0]), prompt.reply)


@clause(
    "render.request-template",
    cases=conversations.with_own_template,
    needs=["chat", "tokenize"],
    private=True,
    uses_generate=False,
    harm="silent",
    effect="a chat template sent in a request is ignored, or routes treat it differently",
)
def test_a_requests_template_is_refused_or_used(server: Server, target: Target, case: Case) -> None:
    """A chat template sent in a request is either refused with 400 or used. Every route, pooling too, decides alike."""
    for chat in case:
        said = as_text(replace(chat, messages=[{"role": "user", "content": chat.params["chat_template"]}]))
        requests = [chat, to_tokenize(chat), *[to_render(chat)] * target.has("render")]
        written, *replies = server.send([to_tokenize(said), *requests, *[to_pooling(chat)] * target.has("pooling")])
        for reply in replies if usable(written) else ():
            expect_template_refused_or_used(reply, prompt_ids_in(written) or [])
            expect(reply, replies[0]).equal("template refused", observed=refused(reply), expected=refused(replies[0]))


@clause(
    "render.sampling-params",
    cases=conversations.with_sampling_params,
    tokens=30,
    needs=["chat", "render"],
    quiet=True,
    private=True,
    uses_generate=False,
    harm="silent",
    effect="render drops or changes sampling parameters or the cache salt",
)
def test_render_keeps_every_sampling_parameter(server: Server, target: Target, case: Case) -> None:
    """Render keeps every sampling parameter and the cache salt. It may leave one out only if generate's default has the
    same effect."""
    texts = [as_completions(chat, target) for chat in case]
    for request, reply in zip(case + texts, server.send([to_render(each) for each in case + texts]), strict=True):
        if usable(reply):
            expect_params_kept(request, reply, target)


@clause(
    "render.then-generate",
    cases=conversations.greedy,
    tokens=30,
    needs=["chat", "render", "alternatives"],
    harm="silent",
    effect="render followed by generate gives different tokens or logprobs than chat",
)
def test_render_then_generate_is_chat(server: Server, target: Target, case: Case) -> None:
    """Generate takes render's reply as it is, and gives chat's greedy ids and logprobs, up to a near-tie."""
    for chat in case:
        if generate := rendered_for_generate(server, chat):
            whole, in_steps = server.send([chat, generate])
            expect_same_answers("after render", [(whole, in_steps)], target)
            if whole.only and in_steps.only:
                counts = len(in_steps.only.token_ids), len(whole.only.token_ids)
                expect(in_steps, whole).equal("number of tokens", observed=counts[0], expected=counts[1])


@clause(
    "render.derender",
    cases=conversations.forced_endings,
    tokens=60,
    needs=["chat", "render", "derender"],
    harm="silent",
    effect="derender returns different text than chat for the same tokens",
    harm_by_subject={"total tokens": ("cosmetic", "derender's `usage` differs from chat's")},
)
def test_derender_gives_chats_text(server: Server, target: Target, case: Case) -> None:
    """Derender turns generate's reply into the text, reasoning, finish reason and usage that chat gives."""
    for chat in case:
        generate = rendered_for_generate(server, chat)
        whole, generated = server.send([chat, generate]) if generate else (None, None)
        if not (whole and generated and whole.only and generated.only):
            continue
        reply = server.send_alone(to_derender(generated.document, chat, len(generated.prompt_ids)))
        if usable(reply):
            check, ours, chats = expect(reply, whole), reply.document, whole.document
            check.equal("derendered text", observed=said_in(ours, target), expected=said_in(chats, target))
            check.equal(
                "finish reason", observed=ours["choices"][0]["finish_reason"], expected=whole.only.finish_reason
            )
            check.equal("total tokens", observed=ours["usage"]["total_tokens"], expected=chats["usage"]["total_tokens"])
