"""A vLLM plugin that gives a CPU engine a GPU's noise, or a fault. It runs in the server, and does nothing until told.

With this folder on the server's PYTHONPATH, and in dev mode:

    curl URL/collective_rpc --json '{"method": "set_conditions", "kwargs": {"noise": "0.04"}}'
"""

import zlib
from dataclasses import replace

_conditions = {"noise": 0.0, "fault": None}


def filters_skipped_without_seeded_or_greedy_requests(metadata):
    """A GPU hands exactly these batches to another sampler, FlashInfer's."""
    return replace(metadata, top_k=None, top_p=None) if metadata.all_random and not metadata.generators else metadata


def _set_conditions(worker, noise="0", fault=None):
    _conditions.update(noise=float(noise), fault=fault and globals()[fault])


def register():
    import torch
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.v1.sample.sampler import Sampler
    from vllm.v1.worker.worker_base import WorkerBase

    if hasattr(WorkerBase, "set_conditions"):  # A forked engine loads its plugins again.
        return
    compute, sample = LogitsProcessor.forward, Sampler.sample

    def noisy(self, *arguments, **options):
        """The noise comes before the sampler and the logprobs, and the same batch gets the same."""
        logits = compute(self, *arguments, **options)
        if logits is None or not _conditions["noise"]:
            return logits
        batch = zlib.crc32(logits[:, :32].float().contiguous().numpy().tobytes())
        noise = torch.randn(logits.shape, generator=torch.Generator().manual_seed(batch))
        return (logits + _conditions["noise"] * noise).to(logits.dtype)

    def faulty(self, logits, metadata, *arguments, **options):
        fault = _conditions["fault"]
        return sample(self, logits, fault(metadata) if fault else metadata, *arguments, **options)

    LogitsProcessor.forward, Sampler.sample, WorkerBase.set_conditions = noisy, faulty, _set_conditions
