"""Faults in what the logprobs are, which only the reference can name."""

from . import plants

SAMPLED, SENDERS = "reference.sampled", ["traffic.only-filtered"]


@plants(SAMPLED, kind=2, senders=SENDERS, word="logprobs-mode", cause="the request's temperature is applied")
def raw_logprobs_come_after_the_temperature(wrap):
    """As when a kernel divides in place. Filters and biases still come later, so the probe finds raw logprobs."""
    from vllm.v1.sample.sampler import Sampler

    temperatures = [None]

    @wrap(Sampler, "forward")
    def forward(original, self, logits, sampling_metadata, *arguments, **options):
        temperatures[0] = None if sampling_metadata.all_greedy else sampling_metadata.temperature
        try:
            return original(self, logits, sampling_metadata, *arguments, **options)
        finally:
            temperatures[0] = None

    @wrap(Sampler, "compute_logprobs")
    def compute_logprobs(original, logits):
        asked = temperatures[0]
        return original(logits if asked is None else logits.float() / asked.where(asked > 1e-5, 1.0)[:, None])


@plants(SAMPLED, kind=13, senders=SENDERS, word="other-weights", cause="other weights")
def the_head_has_other_weights(wrap):
    import torch
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    @wrap(LogitsProcessor, "_get_logits")
    def get_logits(original, self, hidden, *arguments, **options):
        gains = 1 + 0.3 * torch.randn(hidden.shape[-1], generator=torch.Generator().manual_seed(0))
        return original(self, (hidden * gains).to(hidden.dtype), *arguments, **options)
