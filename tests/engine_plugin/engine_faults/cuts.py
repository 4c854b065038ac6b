"""Faults that cut a distribution too short."""

from dataclasses import replace

from . import plants

EXACT, HIDDEN, TAIL = "sampling.filters-exact", "sampling.no-hidden-filter", "sampling.tail"
HOT = ["traffic.hot-samples", "sampling.independent"]


def _sampling(wrap):
    """Decorates a function that may edit the logits before the temperature, and returns changes to the metadata."""
    from vllm.v1.sample.sampler import Sampler

    def put_in_place(fault):
        @wrap(Sampler, "sample")
        def sample(original, self, logits, metadata, *arguments, **options):
            changes = {} if metadata.all_greedy else fault(logits, metadata) or {}
            return original(self, logits, replace(metadata, **changes), *arguments, **options)

    return put_in_place


def _one_fewer(logits, metadata):
    top_k = metadata.top_k
    return top_k is not None and {"top_k": top_k - ((top_k > 1) & (top_k < logits.shape[1])).int()}


@plants(EXACT, kind=9, cause="last token")
@plants(EXACT, kind=9, server="processed", extended=True)
def top_k_one_too_few(wrap):
    _sampling(wrap)(_one_fewer)


@plants(EXACT, kind=9, extended=True)
def top_k_one_too_few_with_seeds(wrap):
    _sampling(wrap)(lambda logits, metadata: metadata.generators and _one_fewer(logits, metadata))


@plants(EXACT, kind=9, extended=True)
def top_k_one_too_few_in_a_large_batch(wrap):
    _sampling(wrap)(lambda logits, metadata: len(logits) > 16 and _one_fewer(logits, metadata))


@plants(EXACT, kind=9, extended=True)
def top_k_one_too_few_alone(wrap):
    _sampling(wrap)(lambda logits, metadata: len(logits) == 1 and _one_fewer(logits, metadata))


@plants(EXACT, kind=9, extended=True)
def top_k_one_too_few_without_logprobs(wrap):
    _sampling(wrap)(lambda logits, metadata: metadata.max_num_logprobs is None and _one_fewer(logits, metadata))


@plants(EXACT, kind=9, cause="not applied", extended=True)
def filters_skipped_without_logprobs(wrap):
    _sampling(wrap)(lambda logits, metadata: metadata.max_num_logprobs is None and {"top_k": None, "top_p": None})


def _capped(wrap, cap):
    @_sampling(wrap)
    def fault(logits, metadata):
        top_k = metadata.top_k
        return top_k is not None and {"top_k": top_k.where(top_k == logits.shape[1], top_k.clamp(max=cap))}


@plants(EXACT, kind=9, extended=True)
def top_k_capped_at_16(wrap):
    _capped(wrap, 16)


@plants(TAIL, kind=9, senders=HOT, word="hidden-filter", extended=True)
def top_k_capped_at_128(wrap):
    _capped(wrap, 128)


@plants(EXACT, kind=9, cause="last token", extended=True)
@plants(EXACT, kind=9, server="processed")
def top_p_drops_the_token_that_crosses_it(wrap):
    from vllm.v1.sample.ops import topk_topp_sampler

    @wrap(topk_topp_sampler, "apply_top_k_top_p")
    def apply(original, logits, top_k, top_p):
        logits = original(logits, top_k, top_p)
        for row, share in zip(logits, () if top_p is None else top_p, strict=False):
            if share < 1 and len(kept := row.isfinite().nonzero()[:, 0]) > 1:
                row[kept[row[kept].argmin()]] = -float("inf")
        return logits


@plants(EXACT, kind=9, cause="too narrow", extended=True)
@plants(EXACT, kind=9, server="processed", extended=True)
def top_p_a_twentieth_too_narrow(wrap):
    @_sampling(wrap)
    def fault(logits, metadata):
        return (top_p := metadata.top_p) is not None and {"top_p": top_p.where(top_p == 1, 0.95 * top_p)}


@plants(EXACT, kind=9, extended=True)
def top_p_before_the_temperature(wrap):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    @_sampling(wrap)
    def fault(logits, metadata):
        logits.copy_(apply_top_k_top_p(logits, metadata.top_k, metadata.top_p))
        return {"top_k": None, "top_p": None}


@plants(EXACT, kind=9, extended=True)
@plants(EXACT, kind=9, server="processed", extended=True)
def min_p_a_fifth_too_strict(wrap):
    from vllm.v1.sample.logits_processor.builtin import MinPLogitsProcessor

    @wrap(MinPLogitsProcessor, "apply")
    def apply(original, self, logits):
        if self.min_p_count:
            shares = (logits - logits.amax(-1, keepdim=True)).exp()
            logits.masked_fill_(shares < (1.2 * self.min_p).clamp(max=1), -float("inf"))
        return logits


@plants("sampling.top-p", kind=9, senders=["traffic.filtered"], extended=True)
def top_p_before_min_p(wrap):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

    @_sampling(wrap)
    def fault(logits, metadata):
        scaled = logits / metadata.temperature.where(metadata.temperature > 1e-5, 1.0)[:, None]
        logits.masked_fill_(apply_top_k_top_p(scaled, metadata.top_k, metadata.top_p).isinf(), -float("inf"))
        return {"top_k": None, "top_p": None}


@plants(HIDDEN, kind=5, extended=True)
def the_narrowest_top_k_holds_for_the_batch(wrap):
    _sampling(wrap)(lambda logits, each: each.top_k is not None and {"top_k": 0 * each.top_k + each.top_k.min()})


def _hidden(wrap, name, value):
    """For the rows that set none."""
    import torch

    @_sampling(wrap)
    def fault(logits, metadata):
        asked, off = getattr(metadata, name), logits.shape[1] if name == "top_k" else 1.0
        hidden = torch.full((len(logits),), value)
        return {name: hidden if asked is None else asked.where(asked != off, hidden.to(asked.dtype))}


@plants(HIDDEN, kind=9, cause="top_p", word="hidden-filter")
@plants(HIDDEN, kind=9, server="processed", extended=True)
@plants(TAIL, kind=9, senders=HOT, word="hidden-filter", extended=True)
def hidden_top_p_of_095(wrap):
    _hidden(wrap, "top_p", 0.95)


@plants(HIDDEN, kind=9, extended=True)
def hidden_top_p_of_099(wrap):
    _hidden(wrap, "top_p", 0.99)


@plants(TAIL, kind=9, senders=HOT, word="hidden-filter")
def hidden_top_k_of_200(wrap):
    _hidden(wrap, "top_k", 200)


@plants(TAIL, kind=9, senders=HOT, word="hidden-filter", extended=True)
def hidden_top_k_of_1000(wrap):
    _hidden(wrap, "top_k", 1000)


@plants(HIDDEN, kind=9, extended=True)
@plants(TAIL, kind=9, senders=HOT, word="hidden-filter", extended=True)
def hidden_min_p_of_a_hundredth(wrap):
    @_sampling(wrap)
    def fault(logits, metadata):
        shares = ((logits - logits.amax(-1, keepdim=True)) / metadata.temperature.clamp(min=0.01)[:, None]).exp()
        logits.masked_fill_(shares < 0.01, -float("inf"))


@plants(HIDDEN, kind=9, cause="vocabulary", extended=True)
def last_ids_are_never_drawn(wrap):
    """As in a kernel that leaves out a last, partial block."""

    @_sampling(wrap)
    def fault(logits, metadata):
        logits[:, logits.shape[1] // 256 * 256 :] = -float("inf")
