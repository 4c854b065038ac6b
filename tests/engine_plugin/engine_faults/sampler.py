"""Faults in the sampler."""

from dataclasses import replace

from . import plants


@plants("sampling.top-k", kind=9, senders=["traffic.only-filtered"])
@plants("sampling.top-p", kind=9, senders=["traffic.only-filtered"])
def filters_skipped_without_seeded_or_greedy_requests(wrap):
    """A GPU hands exactly these batches to another sampler, FlashInfer's."""
    from vllm.v1.sample.sampler import Sampler

    @wrap(Sampler, "sample")
    def sample(original, self, logits, metadata, *arguments, **options):
        if metadata.all_random and not metadata.generators:
            metadata = replace(metadata, top_k=None, top_p=None)
        return original(self, logits, metadata, *arguments, **options)
