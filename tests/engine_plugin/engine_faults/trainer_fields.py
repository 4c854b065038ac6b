"""Faults in sampling masks, teacher scoring and trace replay. Only model runner V2 has those."""

import copy
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from . import plants

in_masks = partial(plants, server="sampling-mask")
in_replies = partial(in_masks, senders=["sampling.mask-exact"])
in_traces = in_teacher = partial(plants, server="trace-replay")


def _of_the_runner(name, gpu_module, cpu_module="sampler"):
    """From 0.34 on a CPU has classes of its own."""
    if find_spec("vllm.v1.worker.cpu.standalone_model_runner"):
        return getattr(import_module(f"vllm.v1.worker.cpu.{cpu_module}"), f"CPU{name}")
    return getattr(import_module(f"vllm.v1.worker.gpu.sample.{gpu_module}"), name)


def _masks_come_from(wrap, edit):
    @wrap(_of_the_runner("SamplingMaskTensors", "output"), "from_logits")
    def from_logits(original, logits, *arguments, **options):
        return original(edit(logits.clone()), *arguments, **options)


def _sampler_gets(wrap, edit):
    @wrap(_of_the_runner("Sampler", "sampler"), "add_request")
    def add_request(original, self, *arguments):
        edit(params := copy.copy(arguments[-1]))
        return original(self, *arguments[:-1], params)


def _logprobs_become(wrap, edit):
    @wrap(_of_the_runner("Sampler", "sampler"), "__call__")
    def sample(original, *arguments):
        if (output := original(*arguments)).logprobs_tensors is not None:
            edit(output.logprobs_tensors.logprobs)
        return output


def _teacher_reads(wrap, edit):
    """`edit` gets the states of the requests that are scored, the hidden states and the batch."""

    @wrap(_of_the_runner("PromptLogprobsWorker", "prompt_logprob", "logprob"), "compute_prompt_token_id_logprobs")
    def compute(original, self, logits_fn, hidden_states, input_batch, *arguments):
        hidden_states = edit(self.token_id_scores, hidden_states, input_batch)
        return original(self, logits_fn, hidden_states, input_batch, *arguments)


@in_replies("sampling.mask", kind=5)
def masks_go_to_the_next_request(wrap):
    _masks_come_from(wrap, lambda logits: logits.roll(1, 0))


@in_replies("sampling.mask", kind=1)
def a_stream_repeats_its_earlier_masks(wrap):
    from vllm.v1.engine.output_processor import RequestState

    @wrap(RequestState, "_new_completion_output")
    def new_output(original, self, *arguments, **options):
        so_far = list(self.sampling_mask_chunks)
        output = original(self, *arguments, **options)
        self.sampling_mask_chunks = so_far
        return output


@in_replies("sampling.mask-logprobs", kind=2)
def masks_hold_a_token_that_was_filtered_out(wrap):
    def keep_one_more(logits):
        logits[:, 700] = 0
        return logits

    _masks_come_from(wrap, keep_one_more)


@in_replies("sampling.mask-logprobs", kind=2)
def logprobs_are_normalised_over_more_than_the_mask(wrap):
    _logprobs_become(wrap, lambda logprobs: logprobs.sub_(0.01))


@in_masks("sampling.mask-exact", kind=9, cause="top_p")
def top_p_is_a_fifth_too_narrow(wrap):
    """Masks, draws and logprobs all agree with each other."""

    def narrow(params):
        params.top_p *= 0.8 if params.top_p < 1 else 1

    _sampler_gets(wrap, narrow)


@in_masks("sampling.mask-exact", kind=9, cause="top_k")
def top_k_keeps_one_more_without_logprobs(wrap):
    def widen(params):
        params.top_k += params.logprobs is None

    _sampler_gets(wrap, widen)


@in_masks("sampling.mask-exact", kind=9, with_model=True)
def a_wide_top_k_is_capped(wrap):
    def cap(params):
        params.top_k = min(params.top_k, 512)

    _sampler_gets(wrap, cap)


@in_masks("errors.mask-needs-top-k", kind=9)
def a_request_without_top_k_gets_one(wrap):
    from vllm.v1.engine.input_processor import InputProcessor

    @wrap(InputProcessor, "_validate_params")
    def validate(original, self, params, *arguments, **options):
        params.top_k = params.top_k or 20 * (params.temperature > 0)
        return original(self, params, *arguments, **options)


@in_teacher("logprobs.teacher", kind=4)
def teacher_rows_are_one_position_late(wrap):
    _teacher_reads(wrap, lambda states, hidden, batch: hidden.roll(-1, 0))


@in_teacher("logprobs.teacher", kind=2)
def teacher_scores_have_a_temperature(wrap):
    _teacher_reads(wrap, lambda states, hidden, batch: hidden / 0.95)


@in_teacher("logprobs.teacher", kind=4)
def teacher_ids_are_sorted_in_each_row(wrap):
    def sort(states, hidden, batch):
        for state in states.values():
            state.token_ids = state.token_ids.where(state.pad.any(1, keepdim=True), state.token_ids.sort(1).values)
        return hidden

    _teacher_reads(wrap, sort)


@in_teacher("logprobs.teacher-cached", kind=4)
def teacher_rows_slip_after_a_cache_hit(wrap):
    def slip(states, hidden, batch):
        computed = dict(zip(batch.req_ids, batch.num_computed_prefill_tokens_np, strict=False))
        has_a_hit = any(state.scores is None and computed.get(name) for name, state in states.items())
        return hidden.roll(-1, 0) if has_a_hit else hidden

    _teacher_reads(wrap, slip)


@in_teacher("logprobs.teacher-chunked", kind=4)
def teacher_rows_of_earlier_chunks_are_lost(wrap):
    def forget(states, hidden, batch):
        for state in states.values():
            if state.scores is not None:
                state.scores.zero_()
        return hidden

    _teacher_reads(wrap, forget)


@in_traces("sampling.trace", kind=1)
def a_trace_is_one_step_late(wrap):
    def delay(params):
        if trace := params.trace_decode_token_ids:
            params.trace_decode_token_ids = [trace[0], *trace[:-1]]

    _sampler_gets(wrap, delay)


@in_traces("sampling.trace", kind=11)
def a_stop_id_ends_a_trace(wrap):
    from vllm.v1.engine.input_processor import InputProcessor

    @wrap(InputProcessor, "_normalize_trace_replay_params")
    def normalize(original, self, params, *arguments):
        stop_ids = params.stop_token_ids
        original(self, params, *arguments)
        params.stop_token_ids = stop_ids


@in_traces("logprobs.trace", kind=2)
def a_replayed_token_has_the_logprob_of_the_best(wrap):
    _logprobs_become(wrap, lambda logprobs: logprobs[:, 0].copy_(logprobs.amax(1)))


@in_traces("isolation.trace", kind=13)
def a_slot_keeps_its_last_trace(wrap):
    @wrap(_of_the_runner("TraceReplayState", "trace_replay"), "add_request")
    def add_request(original, self, slot, params):
        if params.trace_decode_token_ids:
            original(self, slot, params)
