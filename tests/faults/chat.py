"""Faults of the chat route."""

from stand_in_megatron import megatron

from faults.registry import breaks


def _answers(call):
    return [message for message in call.body.get("messages", ()) if message["role"] == "assistant"]


def _chat_choices(call):
    return call.choices if call.route == "chat" else []


@breaks("chat.ids-on-request", kind=9)
def ids_always_come(call):
    call.body["return_token_ids"] = True


@breaks("chat.logprobs-on-request", kind=9)
def logprobs_always_come(call):
    if call.route == "chat":
        call.body["logprobs"] = True


@breaks("chat.logprobs-on-request", kind=1)
def logprobs_come_only_with_ids(call):
    for choice in _chat_choices(call):
        if choice["token_ids"] is None:
            choice["logprobs"] = None


@breaks("chat.usage", kind=1)
def chat_counts_the_prompt_for_each_choice(call):
    if choices := _chat_choices(call):
        call.reply["usage"]["prompt_tokens"] *= len(choices)


@breaks("chat.finish-reason", kind=11)
def chat_always_says_stop(call):
    for choice in _chat_choices(call):
        choice["finish_reason"] = "stop"


@breaks("chat.ignore-eos", kind=11)
def chat_drops_ignore_eos(call):
    if call.route == "chat":
        call.body.pop("ignore_eos", None)


@breaks("chat.reasoning-tokens", kind=1)
def reasoning_has_no_logprobs(call):
    for choice in _chat_choices(call):
        if choice["message"]["reasoning"] and choice["logprobs"]:
            choice["logprobs"]["content"] = []


@breaks("chat.earlier-reasoning", kind=14)
def reasoning_is_pasted_into_the_content(call):
    for message in _answers(call):
        message["content"] = (message.get("reasoning") or message.get("reasoning_content") or "") + message["content"]


@breaks("chat.tool-loop-reasoning", kind=14)
def reasoning_content_is_dropped(call):
    for message in _answers(call):
        message.pop("reasoning_content", None)


@breaks("chat.turns-extend", kind=14)
def earlier_answers_are_stripped(call):
    for message in _answers(call):
        message["content"] = message["content"].strip()


@breaks("chat.megatron-fields", kind=9, every_path=True, probed=True)
def raw_text_always_comes(call):
    """On the stand-in, since Megatron needs a GPU."""
    if call.body:
        call.body["return_raw_text"] = True
    return megatron(call)
