"""A vLLM plugin that gives a CPU engine a GPU's noise, or a fault. It runs in the server, and does nothing until told.

With this folder on the server's PYTHONPATH, and in dev mode:

    curl URL/collective_rpc --json '{"method": "set_conditions", "kwargs": {"noise": "0.04", "fault": "NAME"}}'
"""

import importlib
import inspect
import sys
import zlib
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

_in_force = ExitStack()


def _wrap(owner, name):
    def put_in_place(replacement):
        original = getattr(owner, name)

        def wrapped(*arguments, **options):
            return replacement(original, *arguments, **options)

        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
        _in_force.enter_context(patch.object(owner, name, staticmethod(wrapped) if is_static else wrapped))

    return put_in_place


def _noisy(spread, original, *arguments, **options):
    """The noise comes before the sampler and the logprobs, and the same batch gets the same."""
    import torch

    if (logits := original(*arguments, **options)) is None:
        return None
    batch = zlib.crc32(logits[:, :32].float().contiguous().numpy().tobytes())
    noise = torch.randn(logits.shape, generator=torch.Generator().manual_seed(batch))
    return (logits + spread * noise).to(logits.dtype)


def _fault_named(name):
    """Read afresh, so that a fault can be edited while its server runs."""
    for module in [each for each in sys.modules if each.partition(".")[0] == "engine_faults"]:
        del sys.modules[module]
    importlib.invalidate_caches()
    return {fault.__name__: fault for fault, *_ in importlib.import_module("engine_faults").PLANTED}[name]


def _set_conditions(worker=None, noise="0", fault="", wipe=""):
    from vllm.model_executor.layers.logits_processor import LogitsProcessor

    _in_force.close()
    # Half-loaded weights can put NaN into the KV cache, where it spoils later requests even in a free block.
    for cache in worker.model_runner.kv_caches if wipe and worker else ():
        cache.zero_()
    if float(noise):
        _wrap(LogitsProcessor, "forward")(partial(_noisy, float(noise)))
    if fault:
        _fault_named(fault)(_wrap)


def register():
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.worker.worker_base import WorkerBase

    if hasattr(WorkerBase, "set_conditions"):  # A forked engine loads its plugins again.
        return
    pass_on = AsyncLLM.collective_rpc

    async def in_the_api_process_too(self, method, timeout=None, args=(), kwargs=None):
        if method == "set_conditions":
            _set_conditions(**kwargs or {})
        return await pass_on(self, method, timeout, args, kwargs)

    WorkerBase.set_conditions, AsyncLLM.collective_rpc = _set_conditions, in_the_api_process_too
