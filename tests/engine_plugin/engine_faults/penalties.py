"""Faults in the penalties and the bias."""

from dataclasses import replace

from . import plants

PRESENCE, FREQUENCY, REPETITION = (f"sampling.{name}-penalty" for name in ("presence", "frequency", "repetition"))
LATE = "sampling.late-penalties"


def _penalising(wrap):
    """Decorates a function of the logits, the batch's metadata and `apply`, which takes changes to that metadata."""
    from vllm.v1.sample.sampler import Sampler

    def put_in_place(fault):
        @wrap(Sampler, "apply_penalties")
        def apply_penalties(original, logits, metadata, outputs):
            def apply(outputs=outputs, **changes):
                return original(logits, replace(metadata, **changes), outputs)

            return logits if metadata.no_penalties else fault(logits, metadata, apply)

    return put_in_place


def _scaled(wrap, name, change):
    _penalising(wrap)(lambda logits, metadata, apply: apply(**{name: change(getattr(metadata, name))}))


def _only(metadata, *names):
    """Changes that switch every other penalty off."""
    off = {"presence_penalties": 0.0, "frequency_penalties": 0.0, "repetition_penalties": 1.0}
    return {name: 0 * getattr(metadata, name) + value for name, value in off.items() if name not in names}


def _windowed(wrap, name, window):
    @_penalising(wrap)
    def fault(logits, metadata, apply):
        for each in ("repetition_penalties", "frequency_penalties", "presence_penalties"):
            outputs = [output[-window:] if each == name else output for output in metadata.output_token_ids]
            apply(outputs, **_only(metadata, each))
        return logits


@plants(PRESENCE, kind=9, cause="too little", extended=True)
def presence_penalty_a_tenth_too_small(wrap):
    _scaled(wrap, "presence_penalties", lambda value: 0.9 * value)


@plants(PRESENCE, kind=9, cause="too much", extended=True)
@plants(PRESENCE, kind=9, cause="too much", extended=True, server="processed")
def presence_penalty_a_tenth_too_large(wrap):
    _scaled(wrap, "presence_penalties", lambda value: 1.1 * value)


@plants(FREQUENCY, kind=9, cause="too much")
def frequency_penalty_a_tenth_too_large(wrap):
    _scaled(wrap, "frequency_penalties", lambda value: 1.1 * value)


@plants(FREQUENCY, kind=9, extended=True)
def prompt_counts_as_output(wrap):
    @_penalising(wrap)
    def fault(logits, metadata, apply):
        rows = zip(metadata.prompt_token_ids.tolist(), metadata.output_token_ids, strict=True)
        return apply([[*prompt, *output] for prompt, output in rows])


@plants(FREQUENCY, kind=9, extended=True)
def penalties_skipped_without_a_greedy_request(wrap):
    _penalising(wrap)(lambda logits, metadata, apply: logits if metadata.all_random else apply())


@plants(REPETITION, kind=9, cause="too little", extended=True)
def repetition_penalty_a_tenth_too_near_one(wrap):
    _scaled(wrap, "repetition_penalties", lambda value: 1 + 0.9 * (value - 1))


@plants(REPETITION, kind=9, cause="too much", extended=True)
def repetition_penalty_applied_twice(wrap):
    _scaled(wrap, "repetition_penalties", lambda value: value**2)


@plants(REPETITION, kind=9, extended=True)
def repetition_penalty_skips_the_prompt(wrap):
    @_penalising(wrap)
    def fault(logits, metadata, apply):
        return apply(prompt_token_ids=0 * metadata.prompt_token_ids + logits.shape[1])


@plants(REPETITION, kind=9, extended=True)
def repetition_penalty_divides_negative_logits(wrap):
    @_penalising(wrap)
    def fault(logits, metadata, apply):
        signs = logits.sign()
        logits.abs_()
        apply(**_only(metadata, "repetition_penalties")).mul_(signs)
        return apply(**_only(metadata, "frequency_penalties", "presence_penalties"))


@plants(LATE, kind=9)
@plants(LATE, kind=9, extended=True, server="processed")
@plants(LATE, kind=9, extended=True, server="ngram")
def presence_penalty_forgets_after_32_tokens(wrap):
    _windowed(wrap, "presence_penalties", 32)


@plants(LATE, kind=9, extended=True)
def presence_penalty_forgets_after_64_tokens(wrap):
    _windowed(wrap, "presence_penalties", 64)


@plants(LATE, kind=9, cause="forgets", extended=True)
def repetition_penalty_forgets_after_128_tokens(wrap):
    _windowed(wrap, "repetition_penalties", 128)


@plants(LATE, kind=9, cause="too little", extended=True)
def frequency_penalty_counts_to_128(wrap):
    _windowed(wrap, "frequency_penalties", 128)


@plants("sampling.logit-bias", kind=9, cause="too little", extended=True)
def bias_a_tenth_too_small(wrap):
    from vllm.v1.sample.logits_processor.builtin import LogitBiasLogitsProcessor

    @wrap(LogitBiasLogitsProcessor, "apply")
    def apply(original, self, logits):
        if self.biases:
            logits[self.logits_slice] += 0.9 * self.bias_tensor
        return logits
