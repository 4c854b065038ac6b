"""Edits that several faults share."""

from proxy import pieces_of


def each_piece(call, edit):
    def edited(events):
        for event in events:
            for piece in pieces_of(event):
                edit(piece)
            yield event

    call.edit_events = edited


def set_logprob(entry, value):
    entry["logprob"] = value
    for first in entry["top_logprobs"][:1]:
        first["logprob"] = value


def map_outputs(call, change):
    """Changes every output logprob alike, so that each reply still agrees with itself."""

    def edit(choice):
        for entry in (choice.get("logprobs") or {}).get("content", ()):
            for each in (entry, *entry["top_logprobs"]):
                each["logprob"] = max(change(each["logprob"]), -9999.0)

    each_piece(call, edit)
    for choice in call.choices:
        edit(choice)


def map_prompts(call, change):
    for item in (call.reply.get("prompt_logprobs") or ()) if call.choices else ():
        for score in (item or {}).values():
            score["logprob"] = change(score["logprob"])


def shift_late(call):
    """Each position gets the values of the one before it, under its own labels."""
    for content in call.sequences:
        values = [[each["logprob"] for each in (entry, *entry["top_logprobs"])] for entry in content]
        for entry, earlier in zip(content[1:], values, strict=False):
            for each, value in zip((entry, *entry["top_logprobs"]), earlier, strict=False):
                each["logprob"] = value


def prompt_of(call):
    return call.body.get("token_ids") or []


def answer_to(call, token_ids):
    """Answers as if the prompt had been these ids, while reporting the real one."""
    real = call.body["token_ids"]
    call.body["token_ids"] = token_ids
    if call.choices:
        call.reply["prompt_token_ids"] = real
