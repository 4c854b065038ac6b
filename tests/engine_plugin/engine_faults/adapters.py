"""Faults in how LoRA adapters are loaded, chosen and applied."""

import copy
from itertools import product

from . import plants

ON_LORA = {"kind": 13, "server": "lora"}
MODULES = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]
LAYERS = range(4)


def _loading(wrap, change):
    """`change` takes the adapter's weights by module, as they were read from disk."""
    from vllm.lora.worker_manager import WorkerLoRAManager

    @wrap(WorkerLoRAManager, "_load_adapter")
    def loaded(original, self, request):
        change((adapter := original(self, request)).loras)
        return adapter


def _mapping(wrap, change):
    """`change` takes each running request's adapter id, or 0, and the batch. It returns the ids to use."""
    from vllm.v1.worker.gpu_input_batch import InputBatch

    @wrap(InputBatch, "make_lora_inputs")
    def mapped(original, self, *counts):
        true = self.request_lora_mapping
        self.request_lora_mapping = change(true[: self.num_reqs].copy(), self)
        try:
            return original(self, *counts)
        finally:
            self.request_lora_mapping = true


def _choosing(wrap, is_forgotten):
    from vllm.entrypoints.serve.engine.serving import BaseServing

    @wrap(BaseServing, "_maybe_get_adapters")
    def chosen(original, self, request, *arguments, **options):
        return None if is_forgotten(request) else original(self, request, *arguments, **options)


def _keying(wrap, change):
    from vllm.v1.core import kv_cache_utils

    @wrap(kv_cache_utils, "_gen_lora_extra_hash_keys")
    def keys(original, request):
        return change(request.lora_request) if request.lora_request else []


@plants("adapters.applied", **ON_LORA, word="other-weights")
def adapters_are_accepted_and_ignored(wrap):
    _mapping(wrap, lambda ids, batch: 0 * ids)


def _leaving_out(layer, module):
    def fault(wrap):
        _loading(wrap, lambda weights: weights[f"model.layers.{layer}.{module}"].lora_b.zero_())

    fault.__name__ = f"{module.partition('.')[2]}_of_layer_{layer}_is_left_unapplied"
    return fault


for _place in product(LAYERS, MODULES):
    _is_quick = _place == (3, "mlp.up_proj")  # It moves the logprobs least.
    plants("adapters.logprobs", **ON_LORA, extended=not _is_quick)(_leaving_out(*_place))


@plants("adapters.logprobs", **ON_LORA, extended=True)
def alpha_is_ignored(wrap):
    _loading(wrap, lambda weights: [setattr(each, "scaling", 1.0) for each in weights.values()])


@plants("adapters.logprobs", **ON_LORA, extended=True)
def ranks_above_eight_are_cut_off(wrap):
    _loading(wrap, lambda weights: [each.lora_a[8:].zero_() for each in weights.values()])


@plants("adapters.logprobs", **ON_LORA, extended=True)
def a_slot_keeps_the_upper_ranks_of_its_last_adapter(wrap):
    from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

    wrap(BaseLinearLayerWithLoRA, "reset_lora")(lambda original, self, index: None)


@plants("adapters.logprobs", **ON_LORA, extended=True)
def load_inplace_keeps_one_old_module(wrap):
    from vllm.lora.worker_manager import WorkerLoRAManager

    first, name = {}, "model.layers.3.self_attn.o_proj"

    @wrap(WorkerLoRAManager, "_load_adapter")
    def loaded(original, self, request):
        adapter = original(self, request)
        adapter.loras[name] = copy.deepcopy(first.setdefault(adapter.id, copy.deepcopy(adapter.loras[name])))
        return adapter


@plants("adapters.logprobs", **ON_LORA, extended=True)
def adapters_end_after_the_first_kv_block(wrap):
    _mapping(wrap, lambda ids, batch: ids * (batch.num_computed_tokens_cpu[: len(ids)] < 128))


@plants("adapters.routes", **ON_LORA, word="other-weights")
def chat_answers_with_the_base_model(wrap):
    _choosing(wrap, lambda request: hasattr(request, "messages"))


@plants("adapters.routes", **ON_LORA, extended=True)
def streamed_completions_answer_with_the_base_model(wrap):
    _choosing(wrap, lambda request: hasattr(request, "echo") and hasattr(request, "prompt") and request.stream)


@plants("adapters.routes", **ON_LORA, extended=True)
def only_the_first_choice_gets_the_adapter(wrap):
    from vllm.v1.engine.output_processor import OutputProcessor

    @wrap(OutputProcessor, "add_request")
    def added(original, self, request, prompt, parent=None, index=0, *rest):
        request.lora_request = None if index else request.lora_request
        return original(self, request, prompt, parent, index, *rest)


@plants("adapters.routes", **ON_LORA, extended=True)
def render_passes_no_model_on(wrap):
    from vllm.entrypoints.scale_out.render.serving import ServingRender

    @wrap(ServingRender, "render_chat_request")
    async def rendered(original, *arguments, **options):
        return (await original(*arguments, **options)).model_copy(update={"model": None})


@plants("adapters.batch", **ON_LORA, word="other-weights")
def a_batch_has_one_adapter(wrap):
    _mapping(wrap, lambda ids, batch: (ids > 0) * ids.max())


@plants("adapters.batch", **ON_LORA, extended=True)
def a_base_request_turns_its_neighbours_adapters_off(wrap):
    _mapping(wrap, lambda ids, batch: ids * ids.all())


@plants("adapters.batch", **ON_LORA, extended=True)
def a_request_that_moves_in_the_batch_leaves_its_adapter_behind(wrap):
    from vllm.v1.worker.gpu_input_batch import InputBatch

    moved = set()

    @wrap(InputBatch, "condense")
    def condensed(original, self):
        before = dict(self.req_id_to_index)
        original(self)
        moved.update(name for name, row in self.req_id_to_index.items() if before[name] != row)

    _mapping(wrap, lambda ids, batch: ids * [name not in moved for name in batch.req_ids])


@plants("adapters.cache", **ON_LORA, extended=True)
def the_cache_key_has_no_adapter(wrap):
    _keying(wrap, lambda adapter: [])


@plants("adapters.cache", **ON_LORA)
def all_adapters_have_one_cache_key(wrap):
    _keying(wrap, lambda adapter: ["lora"])


@plants("adapters.eviction", **ON_LORA)
def an_adapter_that_returns_is_not_copied_into_its_slot(wrap):
    from vllm.lora.model_manager import LoRAModelManager

    seen = set()

    @wrap(LoRAModelManager, "activate_adapter")
    def activated(original, self, number):
        modules, self.modules = self.modules, {} if number in seen else self.modules
        seen.add(number)
        try:
            return original(self, number)
        finally:
            self.modules = modules


@plants("adapters.busy-load", **ON_LORA)
def running_requests_keep_their_old_slots(wrap):
    from vllm.lora.model_manager import LoRAModelManager

    @wrap(LoRAModelManager, "set_adapter_mapping")
    def mapped(original, self, mapping):
        if mapping != self._last_mapping:
            original(self, mapping)


@plants("adapters.reload", **ON_LORA)
def load_inplace_keeps_the_old_weights(wrap):
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    @wrap(LRUCacheWorkerLoRAManager, "add_adapter")
    def added(original, self, request):
        request.load_inplace = False
        return original(self, request)


@plants("adapters.reload", **ON_LORA, extended=True)
def a_folder_is_read_only_once(wrap):
    from vllm.lora.worker_manager import WorkerLoRAManager

    read = {}

    @wrap(WorkerLoRAManager, "_load_adapter")
    def loaded(original, self, request):
        adapter = copy.deepcopy(read.setdefault(request.lora_path, original(self, request)))
        adapter.id = request.lora_int_id
        return adapter


@plants("adapters.reload", **ON_LORA, extended=True)
def the_cache_key_has_only_the_name_again(wrap):
    _keying(wrap, lambda adapter: [adapter.lora_name])


@plants("adapters.refused-load", **ON_LORA)
def a_refused_load_drops_the_name(wrap):
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    @wrap(OpenAIServingModels, "load_lora_adapter")
    async def loaded(original, self, request, **options):
        if not isinstance(answer := await original(self, request, **options), str):
            self.lora_requests.pop(request.lora_name, None)
        return answer


@plants("adapters.unload", **ON_LORA)
def an_unloaded_name_gets_the_base_model(wrap):
    from vllm.entrypoints.serve.engine.serving import BaseServing

    wrap(BaseServing, "_is_model_supported")(lambda original, self, name: True)


@plants("adapters.unload", **ON_LORA, extended=True)
def an_unloaded_name_stays_listed(wrap):
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels

    seen = {}

    @wrap(OpenAIServingModels, "show_available_models")
    async def shown(original, self):
        models = await original(self)
        seen.update((card.id, card) for card in models.data)
        return models.model_copy(update={"data": list(seen.values())})


@plants("adapters.base-reload", **ON_LORA)
def a_reload_of_the_base_empties_the_slots(wrap):
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    @wrap(LoRAModelRunnerMixin, "reset_lora_state")
    def reset(original, self):
        manager = self.lora_manager._adapter_manager
        for module, slot in product(manager.modules.values(), range(manager.lora_slots)):
            module.reset_lora(slot)
