"""Faults in the random noise of draws, and in the precision of logprobs."""

from . import plants

INDEPENDENT, PRECISION = "sampling.independent", "logprobs.precision"
SENDERS = ["traffic.seeded-samples"]


def _drawing(wrap, change):
    """`change` takes fresh noise, a row for each draw, and returns what is used. Seeded rows keep their own."""
    import torch
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
    from vllm.v1.sample.sampler import Sampler

    @wrap(Sampler, "sample")
    def sample(original, self, logits, metadata, *arguments, **options):
        sampled, logprobs = original(self, logits, metadata, *arguments, **options)
        if not metadata.all_greedy:  # The logits now have the temperature in them.
            kept = apply_top_k_top_p(logits, metadata.top_k, None)
            drawn = (kept - change(torch.empty_like(kept).exponential_()).log()).argmax(-1)
            unseeded = torch.tensor([row not in metadata.generators for row in range(len(kept))])
            sampled = drawn.where(unseeded & (metadata.temperature > 1e-5), sampled)
        return sampled, logprobs


@plants(INDEPENDENT, kind=10, cause="rows of a batch")
@plants(INDEPENDENT, kind=10, cause="rows of a batch", server="processed", extended=True)
def one_noise_for_the_whole_batch(wrap):
    _drawing(wrap, lambda noise: noise[:1])


@plants(INDEPENDENT, kind=10, cause="rows of a batch", extended=True)
def noise_repeats_every_eight_rows(wrap):
    _drawing(wrap, lambda noise: noise[[row % 8 for row in range(len(noise))]])


@plants(INDEPENDENT, kind=10, cause="between steps", extended=True)
def noise_renewed_every_fourth_step(wrap):
    steps, rows = iter(range(10**9)), []

    def reuse(noise):
        if next(steps) % 4 == 0:
            rows.clear()
        rows.extend(noise[len(rows) :])
        return noise.new_tensor([row.tolist() for row in rows[: len(noise)]])

    _drawing(wrap, reuse)


@plants(INDEPENDENT, kind=10, extended=True)
def choices_share_their_parents_seed(wrap):
    from vllm.v1.engine.parallel_sampling import ParentRequest

    wrap(ParentRequest, "_get_child_sampling_params")(lambda original, self, index: original(self, 0))


def _logprobs(wrap, compute):
    from vllm.v1.sample.sampler import Sampler

    wrap(Sampler, "compute_logprobs")(lambda original, logits: compute(logits.float()).float())


@plants(PRECISION, kind=6, cause="bfloat16", senders=SENDERS)
def logprobs_in_bfloat16(wrap):
    _logprobs(wrap, lambda logits: logits.bfloat16().log_softmax(-1))


@plants(PRECISION, kind=6, cause="float16", senders=SENDERS, extended=True)
def logprobs_rounded_to_float16(wrap):
    _logprobs(wrap, lambda logits: logits.log_softmax(-1).half())


@plants(PRECISION, kind=6, cause="decimals", senders=SENDERS, extended=True)
def logprobs_rounded_to_four_decimals(wrap):
    _logprobs(wrap, lambda logits: logits.log_softmax(-1).double().round(decimals=4))


@plants(PRECISION, kind=6, cause="probabilities", senders=SENDERS, extended=True)
def probabilities_in_bfloat16(wrap):
    _logprobs(wrap, lambda logits: logits.softmax(-1).bfloat16().float().log())
