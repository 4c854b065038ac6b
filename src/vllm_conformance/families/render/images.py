"""Conversations about pictures, where a rendered prompt holds them, and whether the model saw them."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.agreement import expect_same_answers
from vllm_conformance.checks.conditions import cold
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.families.render.prompts import ask, expect_ids, usable
from vllm_conformance.strategies.pictures import COLOURS, SIZES, picture, showing
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.placeholders import per_image, pixel_positions, safe_features, spans_in, unmasked
from vllm_conformance.wire.rendering import to_generate, to_render
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server

_QUESTION = "What colour is it? One word."


def pictures_in(conversation: Request) -> list[str]:
    contents = (message["content"] for message in conversation.messages if isinstance(message["content"], list))
    return [part["image_url"]["url"] for content in contents for part in content if part["type"] == "image_url"]


@st.composite
def _unlike_pictures(draw: st.DrawFn) -> list[dict[str, Any]]:
    """Of one size, so that only their features tell their prompts apart. Every fixed case has the same two, which a
    server then encodes once."""
    size = draw(st.sampled_from(SIZES))
    return [picture(colour, size) for colour in draw(st.permutations(COLOURS))[:2]]


@st.composite
def pictures_among_words(draw: st.DrawFn, target: Target) -> list[Request]:
    first, second = draw(_unlike_pictures())
    before, between, after = (word.text * 2 for word in draw(words(target, 3)))
    return [showing(before, first, between, second, after), showing(second, after)]


@st.composite
def questions(draw: st.DrawFn, target: Target) -> list[Request]:
    """One question, about each of two pictures."""
    params = NEUTRAL | {"temperature": 0.0, "max_tokens": 2, "ignore_eos": True}
    params["logprobs"] = min(5, target.max_logprobs)
    return [showing(each, _QUESTION).with_params(**params) for each in draw(_unlike_pictures())]


def with_image(server: Server, chat: Request) -> Request | None:
    """What it renders to, unless that would kill the engine. `render.image-placeholders` reports that."""
    (reply,) = ask(server, [to_render(chat)])
    if not usable(reply) or (features := safe_features(reply.document)) is None:
        return None
    return to_generate(reply).with_extra(features=features or None)


def expect_lined_up(rendered: Reply, images: int, target: Target) -> bool:
    body, check = rendered.document, expect(rendered)
    ids, spans = body["token_ids"], spans_in(body)
    counts = [len(per_image(body, member)) for member in ("mm_placeholders", "mm_hashes", "kwargs_data")]
    if not check.equal("placeholders, hashes and tensors", observed=counts, expected=[images] * 3):
        return False
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(ids)]
    in_order = edges == sorted(edges) and all(spans)
    if not check.that("placeholders", in_order, expected=f"in order, within {len(ids)} ids", observed=spans):
        return False
    covered = {position for span in spans for position in span}
    pixels, words = ids[pixel_positions(ids, spans[0])[0]], {word.id for word in target.words}
    outside = [position for position, each in enumerate(ids) if each == pixels and position not in covered]
    swallowed = [position for position in sorted(covered) if ids[position] in words]
    check.equal("placeholders with marks and no is_embed", observed=unmasked(body), expected=[])
    return check.equal("image tokens outside the placeholders", observed=outside, expected=[]) and check.equal(
        "words inside the placeholders", observed=swallowed, expected=[]
    )


def expect_as_on_chat(server: Server, target: Target, chat: Request) -> None:
    """Neither answer may come from blocks that the other left in the cache."""
    if generate := with_image(server, cold(chat)):
        whole, in_steps = server.send([cold(chat), generate])
        if whole.readable and in_steps.readable:
            expect_ids(whole, generate.prompt, in_steps)
            expect_same_answers("with images", [(whole, in_steps)], target)


def filling_a_block(generate: Request, target: Target) -> Request:
    """Only whole KV blocks are cached, so words go after the last image until its last block is whole."""
    end = max((span.stop for span in spans_in(generate.extra)), default=0)
    missing = max(end + -end % target.block_size + 1 - len(generate.prompt), 0)
    if len(generate.prompt) + missing + generate.params.get("max_tokens", 0) > target.context_length:
        return generate
    ids = generate.prompt
    return replace(generate, prompt=[*ids[:end], *(word.id for word in target.filler[:missing]), *ids[end:]])


def widest_gap(first: Completion, second: Completion) -> float | None:
    """The most that one token's score differs, while both have the same context. An unlisted token is at most the
    lowest listed."""
    gaps = []
    for ours, theirs in zip(first.positions, second.positions, strict=False):
        one, other = ours.by_token, theirs.by_token
        if one and other:
            gaps += [value - other.get(token, min(other.values())) for token, value in one.items()]
            gaps += [value - one.get(token, min(one.values())) for token, value in other.items()]
        else:
            gaps += [abs(a - b) for a, b in zip(ours.best_first, theirs.best_first, strict=False)]
        if ours.own.token_id != theirs.own.token_id:
            break
    return max(gaps, default=None)
