"""Faults on the way from the scheduler to the client."""

from itertools import count

from . import plants


@plants("finish.inside-a-draft", kind=11, server="ngram")
def ids_run_past_a_drafted_stop_string(wrap):
    """Undoes the fix of vLLM issue 47616: the text is cut at the stop, and the ids are not."""
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

    @wrap(BaseIncrementalDetokenizer, "update")
    def update(original, self, new_token_ids, stop_terminated):
        every_id = self.token_ids + new_token_ids
        stop = original(self, new_token_ids, stop_terminated)
        self.token_ids[:] = every_id
        return stop


def _untrimmed(wrap, wanted):
    from vllm.v1.core.sched.scheduler import Scheduler

    @wrap(Scheduler, "_update_request_with_output")
    def update(original, self, request, new_token_ids, *arguments, **options):
        kept, stopped = original(self, request, list(new_token_ids), *arguments, **options)
        return new_token_ids if stopped and wanted(request) else kept, stopped


@plants("finish.inside-a-draft", kind=11, server="ngram", extended=True)
def ids_run_past_a_drafted_stop_id(wrap):
    _untrimmed(wrap, lambda request: request.stop_reason in request.sampling_params.stop_token_ids)


@plants("finish.inside-a-draft", kind=11, server="ngram", with_model=True, extended=True)
def ids_run_past_a_drafted_eos(wrap):
    _untrimmed(wrap, lambda request: request.output_token_ids[-1] == request.sampling_params.eos_token_id)


@plants("finish.inside-a-draft", kind=11, server="ngram", extended=True)
def ids_run_past_max_tokens_in_a_draft(wrap):
    _untrimmed(wrap, lambda request: request.num_output_tokens == request.max_tokens)


@plants("stream.every-token", kind=1)
def a_wide_chunk_now_and_then_loses_a_token(wrap):
    """One in 25, from the ids and the logprobs alike, so that usage agrees."""
    from vllm.v1.engine.output_processor import RequestState

    tokens = count(1)

    @wrap(RequestState, "_new_completion_output")
    def new_output(original, self, *arguments, **options):
        output = original(self, *arguments, **options)
        if (
            self.stream_interval > 1
            and len(output.token_ids) > 1
            and sum(next(tokens) % 25 == 0 for _ in output.token_ids)
        ):
            output.token_ids, output.logprobs = output.token_ids[1:], output.logprobs and output.logprobs[1:]
        return output


@plants("stream.echo", kind=4)
def streamed_offsets_start_again(wrap):
    from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion

    @wrap(OpenAIServingCompletion, "_create_completion_logprobs")
    def create(original, self, *arguments, **options):
        return original(self, *arguments, **options | {"initial_text_offset": 0})
