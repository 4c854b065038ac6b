"""`render.` with images: render makes their features, and generate takes them, turn after turn."""

from dataclasses import replace

from vllm_conformance import Case, Server, Target, clause, cold, expect
from vllm_conformance.checks.conditions import send_warm
from vllm_conformance.families.render import images
from vllm_conformance.families.render.images import (
    expect_as_on_chat,
    expect_lined_up,
    filling_a_block,
    widest_gap,
    with_image,
)
from vllm_conformance.families.render.prompts import usable
from vllm_conformance.wire.placeholders import per_image
from vllm_conformance.wire.rendering import to_render


@clause(
    "render.image-placeholders",
    cases=images.pictures_among_words,
    tokens=2,
    needs=["images"],
    private=True,
    harm="silent",
    effect="render's image placeholders, hashes or tensors do not match the images",
)
def test_placeholders_line_up(server: Server, target: Target, case: Case) -> None:
    """For each image, in order, render returns its tensors, a hash that no other image has, and a placeholder that
    covers its tokens and none of the text. If a placeholder also holds the model's marker tokens, `is_embed` says which
    tokens stand for pixels."""
    seen: dict[str, str] = {}
    for chat, reply in zip(case, server.send([to_render(each) for each in case]), strict=True):
        pictures = images.pictures_in(chat)
        if usable(reply) and expect_lined_up(reply, len(pictures), target):
            for picture, digest in zip(pictures, per_image(reply.document, "mm_hashes"), strict=True):
                seen.setdefault(picture, digest)
                owners = [each for each in seen if seen[each] == digest]
                expect(reply).that("image hash", owners == [picture], expected="one for each image", observed=digest)


@clause(
    "render.image-generate",
    cases=images.questions,
    tokens=10,
    needs=["images", "alternatives"],
    harm="silent",
    effect="generate answers a rendered image differently than chat does",
)
def test_generate_takes_rendered_images(server: Server, target: Target, case: Case) -> None:
    """With render's ids and features, generate gives chat's greedy ids and logprobs, up to a near-tie."""
    expect_as_on_chat(server, target, case[0])


@clause(
    "render.image-caches",
    cases=images.questions,
    tokens=10,
    needs=["images", "alternatives"],
    quiet=True,
    harm="silent",
    effect="the model ignores an image, or sees a cached one in its place",
)
def test_another_image_changes_the_logprobs(server: Server, target: Target, case: Case) -> None:
    """The same ids with another image get other logprobs, even while the first image is in the server's caches."""
    salt = cold(case[0]).cache_salt
    rendered = (with_image(server, replace(chat, cache_salt=salt)) for chat in case)
    if len(both := [filling_a_block(each, target) for each in rendered if each]) < 2:
        return
    first = server.send_alone(both[0]).only
    if target.has("prefix_cache") and not send_warm(server, both[:1], after=both[0]):
        return
    second = server.send_alone(both[1]).only
    if first and second and (gap := widest_gap(first, second)) is not None:
        check = expect(second, first, cause="the image is ignored, or a cache serves another image's work")
        check.at_least("change in logprobs with another image", observed=gap, limit=target.tolerance.token)


@clause(
    "render.image-second-turn",
    cases=images.questions,
    tokens=10,
    needs=["images", "alternatives"],
    harm="silent",
    effect="with a second image, render and generate answer differently than chat does",
)
def test_a_second_turn_with_a_second_image(server: Server, target: Target, case: Case) -> None:
    """After an answer and a second image, render and generate still give what chat gives for the whole conversation."""
    first, second = case
    answer = {"role": "assistant", "content": "Ok."}  # A model would repeat a colour, whatever it is shown.
    expect_as_on_chat(server, target, replace(second, messages=[*first.messages, answer, *second.messages]))
