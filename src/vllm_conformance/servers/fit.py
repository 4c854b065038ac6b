"""Where a server of our own goes on this machine, and whether it fits there. It needs neither vLLM nor the weights."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vllm_conformance.contract.model_facts import ModelFacts
from vllm_conformance.errors import ConformanceError
from vllm_conformance.servers import command
from vllm_conformance.servers.catalog import CPU_DEFAULT, ModelEntry
from vllm_conformance.servers.gpus import VISIBLE, GpuMemory, gpu_count, gpu_memory
from vllm_conformance.servers.process import Say
from vllm_conformance.servers.room import free_memory, gib
from vllm_conformance.servers.weight_sizes import Weights, weigh

_SHARING = "The server shares a GPU with another job: {}."


@dataclass(frozen=True)
class Allotment:
    gpus: list[list[str]] = field(default_factory=list)
    """For each `vllm serve`: none for a CPU build."""
    flags: list[str] = field(default_factory=list)
    """What this machine makes necessary."""
    warnings: list[str] = field(default_factory=list)
    named_by_flag: bool = False
    """vLLM then finds them itself, and any variable of ours would change what the flag means."""

    @property
    def shared(self) -> bool:
        return len(self.gpus) > 1 and self.gpus[0] == self.gpus[1]


@dataclass(frozen=True)
class Demand:
    """What an entry, served with these flags, asks of the machine."""

    entry: ModelEntry
    flags: Sequence[str]
    held: int = 0
    """The least that one `vllm serve` holds of weights, over all its processes. 0 if that cannot be told."""
    missing: int = 0
    """The bytes of its weights that are still to be fetched."""

    def allot(self, visible: Sequence[str] | None) -> Allotment:
        """`visible` is None for a CPU build."""
        if visible is None:
            self._require_memory()
            return Allotment()
        if not visible:  # They are neither NVIDIA's nor AMD's, so vLLM must choose.
            return Allotment()
        named = [_named_gpu(each, visible) for each in command.device_ids(self.flags)]
        memory = gpu_memory(named or visible)
        allotment = self._take_gpus(named, memory) if named else self._choose_gpus(visible, memory)
        for gpus in allotment.gpus:
            self._require_gpu_memory(gpus, allotment, memory)
        return self._with_room_to_sleep(allotment)

    def _require_memory(self) -> None:
        if (needed := self.held * command.servers_of(self.entry)) > (free := free_memory()):
            raise ConformanceError(
                f"The weights of {self.entry.name} need {gib(needed)} of memory, and {gib(free)} is free. "
                f"Choose a smaller model, such as --model {CPU_DEFAULT}, or a GPU build of vLLM."
            )

    def _take_gpus(self, named: list[str], memory: dict[str, GpuMemory]) -> Allotment:
        servers = command.servers_of(self.entry)
        busy = [name for name in named if name in memory and memory[name].busy]
        flags = command.share_memory(self.flags, servers) if servers > 1 else []
        return Allotment([named] * servers, flags, [_SHARING.format(_uses(busy, memory))] if busy else [], True)

    def _choose_gpus(self, visible: Sequence[str], memory: dict[str, GpuMemory]) -> Allotment:
        servers, each = command.servers_of(self.entry), command.gpus_needed(self.entry, self.flags)
        unread = GpuMemory(used=0, total=0)
        usable = [name for name in visible if not memory.get(name, unread).busy]
        usable.sort(key=lambda name: -memory.get(name, unread).total)
        if not command.sizes_are_known(self.flags):
            each = max(len(usable) // servers, 1)
        if len(visible) < each:
            raise ConformanceError(
                f"{self.entry.name} needs {each} GPUs for its parallel sizes, and only {len(visible)} can be used here."
            )
        warnings = []
        if len(usable) < each:
            busy = sorted((name for name in visible if name not in usable), key=lambda name: -memory[name].free)
            uses = _uses(busy, memory)
            if not self._may_share(len(visible) <= each * servers):
                raise ConformanceError(
                    f"{self.entry.name} needs {each} idle GPU{'s' * (each > 1)}, and {uses}. vLLM would take the rest "
                    f"of that memory. To share a GPU, give -- --gpu-memory-utilization FRACTION, or set {VISIBLE} to "
                    "just those that the server may have."
                )
            usable = [*usable, *busy][:each]
            warnings.append(_SHARING.format(uses))
        if sets := command.share_gpus(self.entry, self.flags, usable, servers, each):
            return Allotment([gpus.split(",") for gpus in sets], [], warnings)
        return Allotment([usable[:each]] * servers, command.share_memory(self.flags, servers), warnings)

    def _may_share(self, leaves_no_choice: bool) -> bool:
        return command.has_flag(self.flags, "gpu-memory-utilization") or (VISIBLE in os.environ and leaves_no_choice)

    def _require_gpu_memory(self, gpus: list[str], allotment: Allotment, memory: dict[str, GpuMemory]) -> None:
        if not set(gpus) <= memory.keys():
            return
        fraction = command.memory_fraction([*self.flags, *allotment.flags])
        room = sum(min(memory[name].free, fraction * memory[name].total) for name in gpus)
        if self.held > room:
            where = f"GPU {','.join(gpus)}" + ", which its two workers share" * allotment.shared
            raise ConformanceError(
                f"The weights of {self.entry.name} need {gib(self.held)}, and it can have {gib(room)} on {where}. "
                "Use more GPUs (-- --tensor-parallel-size N spreads it over N), or choose a smaller model."
            )

    def _with_room_to_sleep(self, allotment: Allotment) -> Allotment:
        """A sleep moves the weights into the host's memory, and too little of that would get the server killed."""
        needed, free = self.held * len(allotment.gpus), free_memory()
        if needed <= free or command.has_flag(self.flags, "enable-sleep-mode"):
            return allotment
        warning = f"Sleep mode is off: the weights need {gib(needed)} of the host's memory, and {gib(free)} is free."
        return replace(
            allotment, flags=[*allotment.flags, "--no-enable-sleep-mode"], warnings=[*allotment.warnings, warning]
        )


def _named_gpu(device_id: str, visible: Sequence[str]) -> str:
    if not device_id.isdecimal():
        return device_id
    if int(device_id) >= len(visible):
        raise ConformanceError(
            f"--device-ids has {device_id}, and the server sees only GPU {','.join(visible)}. "
            "The flag counts those from 0."
        )
    return visible[int(device_id)]


def _uses(busy: Sequence[str], memory: dict[str, GpuMemory]) -> str:
    return ", ".join(f"GPU {name} has {gib(memory[name].used)} in use" for name in busy)


def demand_of(entry: ModelEntry, facts: ModelFacts, extra_flags: Sequence[str], say: Say) -> Demand:
    """Refuses weights that the disk cannot hold."""
    flags = [*entry.flags, *extra_flags]
    weights = Weights() if command.has_dummy_weights(flags) else weigh(command.at_given_revision(entry, flags), say)
    weights.require_disk(entry.source)
    if command.has_flag(flags, *command.SHRINKING) or not command.sizes_are_known(flags):
        return Demand(entry, flags, missing=weights.missing)
    served = min(weights.size, 2 * weights.parameters)  # vLLM serves float32 in 16 bits
    replicas = 1 if facts.moe else command.parallel_size(flags, "data")  # The replicas of an MoE divide its experts.
    return Demand(entry, flags, served * replicas, weights.missing)


def require_gpu_count(entry: ModelEntry, cpu: bool) -> None:
    if not entry.gpus or (cpu and entry.cpu):
        return
    available = 0 if cpu else gpu_count()
    if available < entry.gpus:
        found = "this vLLM runs on the CPU" if cpu else f"only {available} can be used here"
        raise ConformanceError(
            f"The model {entry.name} needs {entry.gpus} GPU{'s' * (entry.gpus > 1)}, and {found}. "
            f"Choose a smaller one, such as --model {CPU_DEFAULT}, or change its `gpus` in a --models file."
        )
