"""The known faults that `render.` meets."""

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.placeholders import per_image
from vllm_conformance.wire.rendering import prompt_ids_in


@symptom("render-drops-max-tokens-16")
def _max_tokens_left_out(reply: Reply, violation: Violation, target: Target) -> bool:
    return bool(violation.expected == 16 and violation.observed == "left out")


@symptom("derender-keeps-the-stop")
def _stop_left_in(reply: Reply, violation: Violation, target: Target) -> bool:
    chat = target.dialect.read(violation.exchanges[-1]).only
    if chat is None or chat.finish_reason != "stop":
        return False
    last_word = [word.text for word in target.words if [word.id] == chat.token_ids[-1:]]
    ours, chats = ("".join(said.values()) for said in (violation.observed, violation.expected))
    return any(ours.lstrip() == (chats + stop).lstrip() for stop in chat.request.stop_strings or last_word)


@symptom("tokenize-drops-reasoning-content")
def _reasoning_content_ignored(reply: Reply, violation: Violation, target: Target) -> bool:
    """The last exchange is render's answer to the same conversation without its reasoning."""
    messages = reply.request.extra.get("messages", ())
    under_the_old_key = any("reasoning_content" in each and "reasoning" not in each for each in messages)
    thoughtless = target.dialect.read(violation.exchanges[-1]).document.get("token_ids")
    return under_the_old_key and reply.document.get("tokens") == thoughtless


@symptom("responses-pad-tools")
def _tools_padded(reply: Reply, violation: Violation, target: Target) -> bool:
    return any('"strict": null' in str(each.get("message")) for each in reply.document["input_messages"])


@symptom("responses-split-a-turn")
def _turn_split(reply: Reply, violation: Violation, target: Target) -> bool:
    """The third exchange has the ids of the same conversation with a turn for each item."""
    apart = [prompt_ids_in(target.dialect.read(each)) for each in violation.exchanges[2:]]
    return apart == [prompt_ids_in(reply)]


@symptom("render-omits-is-embed")
def _no_placeholder_has_a_mask(reply: Reply, violation: Violation, target: Target) -> bool:
    return all(each.keys() == {"offset", "length"} for each in per_image(reply.document, "mm_placeholders"))
