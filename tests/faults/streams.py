"""Faults in streams, aborts, pauses and cache resets."""

from proxy import Raw, pieces_of

from faults.edits import each_piece, map_outputs
from faults.registry import breaks


def without(call, unwanted):
    call.edit_events = lambda events: (event for event in events if not unwanted(event))


@breaks("stream.same-answer", kind=1)
def last_chunk_loses_its_logprobs(call):
    each_piece(call, lambda piece: piece.update(logprobs=None) if piece["finish_reason"] else None)


@breaks("stream.one-finish", kind=11)
def every_chunk_finishes(call):
    each_piece(call, lambda piece: piece.update(finish_reason=piece["finish_reason"] or "stop"))


@breaks("stream.done", kind=1)
def done_lacks_its_blank_line(call):
    call.edit_events = lambda events: (b"data: [DONE]\n" if event == "[DONE]" else event for event in events)


@breaks("stream.usage", kind=1)
def usage_chunk_lost(call):
    without(call, lambda event: event != "[DONE]" and not pieces_of(event))


@breaks("stream.choices", kind=10)
def stream_ends_with_its_first_finished_choice(call):
    def cut(events):
        for event in events:
            yield event
            if any(piece["finish_reason"] for piece in pieces_of(event)):
                yield "[DONE]"
                return

    call.edit_events = cut


@breaks("stream.split-characters", kind=1)
def chunks_without_text_are_skipped(call):
    without(
        call, lambda event: any(piece["token_ids"] and not any(piece["delta"].values()) for piece in with_ids(event))
    )


def with_ids(event):
    return [piece for piece in pieces_of(event) if "token_ids" in piece]


@breaks("stream.prompt-logprobs", kind=4)
def streamed_prompt_logprobs_are_empty(call):
    call.edit_events = lambda events: (each | {"prompt_logprobs": []} if pieces_of(each) else each for each in events)


@breaks("lifecycle.abort", kind=12)
def abort_is_called_stop(call):
    for choice in call.choices:
        choice["finish_reason"] = choice["finish_reason"].replace("abort", "stop")


@breaks("lifecycle.continue", kind=12, with_model=True)
def aborted_stream_misses_a_token(call):
    seen = []
    without(call, lambda event: seen.append(event) or len(seen) == 2)


@breaks("lifecycle.disconnect", kind=12)
def generates_on_for_a_client_that_left(call):
    call.outlives_its_client = True


@breaks("lifecycle.pause", kind=12, every_path=True)
def pause_loses_its_query(call):
    call.path = call.path.partition("?")[0] if call.path.startswith("/pause") else call.path


@breaks("lifecycle.pause-abort", kind=12, every_path=True)
def pause_does_nothing(call):
    if call.path.startswith("/pause"):
        return Raw(200)
    return None


@breaks("lifecycle.reset-cache", kind=13, every_path=True)
def reset_does_nothing(call):
    return Raw(200, b'{"success": true}') if call.path == "/reset_prefix_cache" else None


@breaks("lifecycle.sleep", kind=13, every_path=True)
def wakes_with_other_numbers(call):
    call.memory["woken"] = call.memory.get("woken") or call.path == "/wake_up"
    if call.memory["woken"] and call.route:
        map_outputs(call, lambda logprob: logprob - 1)


@breaks("lifecycle.reload-weights", kind=13, every_path=True)
def cache_outlives_a_reload(call):
    call.path = call.path.replace("clear_cache=true", "clear_cache=false")


@breaks("lifecycle.reload-weights", kind=13, every_path=True)
def a_reload_gets_200_and_goes_nowhere(call):
    return Raw(200, b'{"results": [null]}') if call.path == "/collective_rpc" else None
