"""Faults that take length, a group or a crowd to show. Each sets in at a share of the server's context or batch.

Those on the server `long` need its sharp attention, or its 256 slots.
"""

from dataclasses import replace

from . import plants

LONG = {"server": "long"}
DENSE = {"with_model": True}
"""The limits of a dense model leave a wide margin, and these proofs share one probe."""


def _changing_positions(wrap, change):
    """For the position encoding alone, in prefill and in decoding alike."""
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @wrap(GPUModelRunner, "_model_forward")
    def forward(original, self, *, positions, **options):
        return original(self, positions=change(positions, self.max_model_len), **options)


@plants("rollout.reference", kind=2, senders=["rollout.long-outputs"], parts_at=7 / 8, word="late-positions")
def positions_stop_growing(wrap):
    _changing_positions(wrap, lambda positions, context: positions.clamp(max=context * 7 // 8))


@plants(
    "rollout.reference", kind=2, senders=["rollout.long-outputs"], parts_at=3 / 4, extended=True, word="late-positions"
)
def positions_wrap(wrap):
    _changing_positions(wrap, lambda positions, context: positions % (context * 3 // 4))


@plants("rollout.reference", kind=2, senders=["rollout.long-outputs"], parts_at=1 / 4, **LONG, word="late-positions")
def positions_in_float16(wrap):
    """It holds every whole number up to 2,048."""
    _changing_positions(wrap, lambda positions, context: positions.half().long().clamp(max=context - 1))


@plants("rollout.reference", kind=2, senders=["rollout.long-outputs"], parts_at=1 / 2, **LONG, word="late-positions")
def attention_has_a_window(wrap):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder

    window = []

    def narrowed(name, original, self, *arguments, **options):
        setattr(self, name, window[0])
        try:
            return original(self, *arguments, **options)
        finally:
            setattr(self, name, -1)

    @wrap(CPUAttentionMetadataBuilder, "build")
    def build(original, self, *arguments, **options):
        window[:] = [self.vllm_config.model_config.max_model_len // 2]
        return narrowed("window_size", original, self, *arguments, **options)

    wrap(CPUAttentionBackendImpl, "forward")(
        lambda *arguments, **options: narrowed("sliding_window", *arguments, **options)
    )


def _decoding_reads_a_wrong_block(wrap, share, count=1):
    """The first block again, in place of the last full ones."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder

    @wrap(CPUAttentionMetadataBuilder, "build")
    def build(original, self, *arguments, **options):
        metadata = original(self, *arguments, **options)
        late = metadata.seq_lens > share * self.vllm_config.model_config.max_model_len
        table = metadata.block_table.clone()
        for row in (late & (metadata.query_start_loc.diff() == 1)).nonzero()[:, 0]:
            full = (metadata.seq_lens[row] - 1) // self.block_size
            table[row, full - count : full] = table[row, 0].item()
        return replace(metadata, block_table=table)


@plants("rollout.long-outputs", kind=3, parts_at=3 / 4, **DENSE)
def decoding_reads_a_wrong_block_late(wrap):
    _decoding_reads_a_wrong_block(wrap, 3 / 4)


@plants("rollout.long-outputs", kind=3, parts_at=0.98, **LONG)
def decoding_reads_8_wrong_blocks_at_the_very_end(wrap):
    _decoding_reads_a_wrong_block(wrap, 0.98, count=8)


@plants("rollout.reference", kind=3, senders=["rollout.long-outputs"], parts_at=0.95, **LONG, word="late-positions")
def decoding_reads_two_wrong_blocks_of_64_near_the_end(wrap):
    _decoding_reads_a_wrong_block(wrap, 0.95, count=2)


@plants("rollout.long-outputs", kind=9, extended=True)
def outputs_are_capped(wrap):
    from vllm.v1.core.sched.scheduler import Scheduler

    @wrap(Scheduler, "add_request")
    def add_request(original, self, request):
        request.max_tokens = min(request.max_tokens, self.max_model_len * 7 // 8)
        return original(self, request)


def _before_sampling(wrap, change):
    """`change` gets the model runner, the logits and the sampling metadata, and returns the last two."""
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    @wrap(GPUModelRunner, "_sample")
    def sample(original, self, logits, drafts):
        honest = self.input_batch.sampling_metadata
        logits, self.input_batch.sampling_metadata = change(self, logits, honest)
        try:
            return original(self, logits, drafts)
        finally:
            self.input_batch.sampling_metadata = honest


def _sharing_noise(wrap, key_of):
    """Children with one key draw with the same noise. `key_of` gets a child's index and its number of tokens."""
    import torch

    def change(runner, logits, metadata):
        generators = dict(metadata.generators)
        for row, name in enumerate(runner.input_batch.req_ids):
            index, _, parent = name.partition("_")
            if index.isdecimal() and row not in generators:
                step = int(
                    runner.input_batch.num_computed_tokens_cpu[row] + 1 - runner.requests[name].num_prompt_tokens
                )
                key = (parent, key_of(int(index), max(step, 0)))
                generators[row] = torch.Generator().manual_seed(hash(key) % 2**62)
        return logits, replace(metadata, generators=generators)

    _before_sampling(wrap, change)


@plants("rollout.groups", kind=10, **DENSE)
def children_beyond_the_eighth_repeat_the_first_eight(wrap):
    _sharing_noise(wrap, lambda index, step: (index % 8, step))


@plants("rollout.groups", kind=10, extended=True)
def children_beyond_the_eighth_begin_alike(wrap):
    _sharing_noise(wrap, lambda index, step: (index if step > 2 else min(index, 8), step))


def _seeding_children(wrap, seed_of):
    from vllm.v1.engine.parallel_sampling import ParentRequest

    @wrap(ParentRequest, "_get_child_sampling_params")
    def child_params(original, self, index):
        params = original(self, index)
        if self.sampling_params.seed is not None:
            params.seed = seed_of(self.sampling_params.seed, index)
        return params


@plants("rollout.seeded-groups", kind=10, **DENSE)
def the_last_eight_children_share_a_seed(wrap):
    _seeding_children(wrap, lambda seed, index: seed + min(index, 56))


@plants("rollout.seeded-groups", kind=9, extended=True)
def children_beyond_the_sixteenth_lose_their_seed(wrap):
    _seeding_children(wrap, lambda seed, index: seed + index if index < 16 else None)


def _in_the_last_quarter_of_the_batch(wrap, change):
    """`change` gets the logits, the sampling metadata, and the rows as they would be if neighbours there swapped."""
    import torch

    def with_swapped_rows(runner, logits, metadata):
        rows = torch.arange(len(logits))
        swaps = (rows >= runner.max_num_reqs * 3 // 4) & ((rows ^ 1) < len(rows))
        return change(logits, metadata, torch.where(swaps, rows ^ 1, rows))

    _before_sampling(wrap, with_swapped_rows)


@plants("rollout.crowd", kind=5, **DENSE)
@plants("rollout.crowd", kind=5, **LONG)
def high_rows_swap_their_logits(wrap):
    _in_the_last_quarter_of_the_batch(wrap, lambda logits, metadata, rows: (logits[rows], metadata))


@plants("rollout.crowd", kind=5, extended=True)
def high_rows_swap_their_temperatures(wrap):
    def change(logits, metadata, rows):
        return logits, metadata if metadata.all_greedy else replace(metadata, temperature=metadata.temperature[rows])

    _in_the_last_quarter_of_the_batch(wrap, change)


@plants("rollout.long-prompts", kind=13, **DENSE)
@plants("rollout.long-prompts", kind=13, **LONG)
def the_block_hash_ignores_late_tokens(wrap):
    from vllm.v1.core import kv_cache_utils

    depths = {}

    @wrap(kv_cache_utils, "hash_block_tokens")
    def hash_block(original, function, parent, tokens, keys=None):
        depth = depths.get(parent, 0)
        depths[found := original(function, parent, tokens if depth < 2 else [], keys)] = depth + 1
        return found


@plants("rollout.long-prompts", kind=13, **LONG)
def the_block_hash_forgets_what_lies_far_back(wrap):
    """Every 16th block begins its chain anew."""
    from vllm.v1.core import kv_cache_utils

    depths = {}

    @wrap(kv_cache_utils, "hash_block_tokens")
    def hash_block(original, function, parent, tokens, keys=None):
        depth = depths.get(parent, 0)
        depths[found := original(function, parent if depth % 16 else None, tokens, keys)] = depth + 1
        return found


@plants("rollout.turns", kind=13, **DENSE)
@plants("rollout.reference", kind=13, senders=["rollout.turns"], **LONG)
def a_prefix_goes_stale_after_many_hits(wrap):
    from collections import Counter

    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    hits = Counter()

    @wrap(GPUModelRunner, "_update_states")
    def update_states(original, self, scheduled):
        for request in (each for each in scheduled.scheduled_new_reqs if each.num_computed_tokens):
            (blocks,) = request.block_ids
            hits[blocks[0]] += 1
            if hits[blocks[0]] > 12:
                blocks[request.num_computed_tokens // self.cache_config.block_size - 1] = blocks[0]
        return original(self, scheduled)
