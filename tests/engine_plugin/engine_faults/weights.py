"""Faults in weight updates. Each leaves one way by which the run can put the original weights back."""

from . import plants


def _norm(worker):
    return worker.model_runner.get_model().model.norm.weight.data


def _reloading(wrap):
    from vllm.v1.worker.gpu_worker import Worker

    return wrap(Worker, "reload_weights")


def _finishing(wrap):
    from vllm.v1.worker.gpu_worker import Worker

    return wrap(Worker, "finish_weight_update")


def _leaving_stale(wrap, is_stale):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    @wrap(Qwen3ForCausalLM, "load_weights")
    def load(original, model, weights):
        return original(model, (pair for pair in weights if not is_stale(pair[0])))


@plants("lifecycle.reload-weights", kind=13)
def reload_does_nothing(wrap):
    _reloading(wrap)(lambda original, worker, **options: None)


@plants("weights.reload", kind=13)
def reload_ignores_its_path(wrap):
    _reloading(wrap)(lambda original, worker, **options: original(worker))


@plants("weights.reload", kind=13, extended=True, word="other-weights")
def reload_is_one_behind(wrap):
    paths = [None]

    @_reloading(wrap)
    def reload(original, worker, weights_path=None):
        paths.append(weights_path)
        return original(worker, weights_path=paths[-2])


@plants("weights.reload", kind=13, extended=True)
def reload_skips_a_path_that_it_has_seen(wrap):
    seen = set()

    @_reloading(wrap)
    def reload(original, worker, weights_path=None):
        if weights_path not in seen:
            seen.add(weights_path)
            original(worker, weights_path=weights_path)


@plants("weights.transfer", kind=13)
def only_the_first_transfer_gets_its_last_chunk(wrap):
    from vllm.v1.worker.gpu_worker import Worker

    whole = []

    @wrap(Worker, "update_weights")
    def update(original, worker, update_info):
        if update_info["part"] < update_info["parts"] - 1 or not whole:
            original(worker, update_info)

    @_finishing(wrap)
    def finish(original, worker):
        whole.append(original(worker))


@plants("weights.colocated", kind=13)
def waking_the_cache_brings_back_a_tensor_from_before_the_sleep(wrap):
    from vllm.v1.worker.cpu_worker import CPUWorker

    saved = []
    wrap(CPUWorker, "sleep")(lambda original, worker, level=1: saved.append(_norm(worker).clone()))

    @wrap(CPUWorker, "wake_up")
    def wake_up(original, worker, tags=None):
        if saved and "kv_cache" in (tags or ()):
            _norm(worker).copy_(saved.pop())


@plants("weights.across-a-pause", kind=12)
def paused_requests_keep_their_keys_and_values(wrap):
    from vllm.v1.core.sched.scheduler import Scheduler

    @wrap(Scheduler, "reset_prefix_cache")
    def reset(original, scheduler, *arguments, **options):
        return bool(scheduler.running) or original(scheduler, *arguments, **options)


@plants("weights.across-a-pause", kind=12, extended=True)
def the_first_token_after_a_resume_is_lost(wrap):
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.output_processor import OutputProcessor

    to_lose = set()

    @wrap(AsyncLLM, "resume_generation")
    def resume(original, engine):
        to_lose.update(engine.output_processor.request_states)
        return original(engine)

    @wrap(OutputProcessor, "process_outputs")
    def process(original, processor, outputs, *arguments, **options):
        kept = [each for each in outputs if each.request_id not in to_lose or each.finish_reason is not None]
        to_lose.difference_update(each.request_id for each in outputs)
        return original(processor, kept, *arguments, **options)


@plants("weights.versions", kind=13)
def a_version_starts_one_token_late(wrap):
    from vllm.v1.engine.output_processor import RequestState

    @wrap(RequestState, "track_weight_version")
    def track(original, state, version):
        starts, before = state.weight_version_starts, len(state.weight_version_starts)
        original(state, version)
        if 0 < before < len(starts):
            starts[-1] = (version, starts[-1][1] + 1)


@plants("weights.versions", kind=13, extended=True)
def finish_forgets_the_version(wrap):
    from vllm.v1.engine.async_llm import AsyncLLM

    wrap(AsyncLLM, "finish_weight_update")(lambda original, engine, weight_version=None: original(engine))


@plants("weights.cache", kind=13)
def a_pause_that_waits_keeps_the_cache(wrap):
    from vllm.v1.engine.async_llm import AsyncLLM

    @wrap(AsyncLLM, "pause_generation")
    def pause(original, engine, mode="abort", clear_cache=True):
        return original(engine, mode=mode, clear_cache=clear_cache and mode != "wait")


@plants("weights.cache", kind=13, extended=True)
def a_reset_gives_up_if_requests_are_paused(wrap):
    from vllm.v1.engine.async_llm import AsyncLLM

    wrap(AsyncLLM, "reset_prefix_cache")(lambda original, engine, *arguments, **options: original(engine))


@plants("weights.routing", kind=7, server="moe")
def one_layers_routing_is_kept_from_the_first_time(wrap):
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsManager

    first = {}

    @wrap(RoutedExpertsManager, "get")
    def get(original, *arguments, **options):
        rows = original(*arguments, **options).copy()
        rows[:, -1] = first.setdefault(len(rows), rows[:, -1].copy())
        return rows


@plants("weights.default-path", kind=13)
def a_reload_without_a_path_scales_a_norm(wrap):
    @_reloading(wrap)
    def reload(original, worker, weights_path=None):
        original(worker, weights_path=weights_path)
        _norm(worker).mul_(1.0 if weights_path else 1.5)


@plants("weights.restored", kind=13)
def each_transfer_scales_a_norm_further(wrap):
    done = []

    @_finishing(wrap)
    def finish(original, worker):
        done.append(original(worker))
        _norm(worker).mul_(1.1 ** len(done))


@plants("weights.refused", kind=13)
def a_checkpoint_that_lacks_tensors_is_refused_after_it_was_loaded(wrap):
    @_reloading(wrap)
    def reload(original, worker, weights_path=""):
        original(worker, weights_path=weights_path)
        if weights_path.endswith("few-tensors"):
            raise ValueError("Following weights were not initialized from checkpoint")


@plants("weights.logprobs", kind=13, senders=["weights.restored"])
def one_small_tensor_is_never_updated(wrap):
    _leaving_stale(wrap, lambda name: name == "model.layers.1.self_attn.k_norm.weight")


@plants("weights.logprobs", kind=13, senders=["weights.restored"], extended=True)
def the_last_projection_is_never_updated(wrap):
    _leaving_stale(wrap, lambda name: name.endswith("layers.1.mlp.down_proj.weight"))


@plants("weights.logprobs", kind=13, server="moe", senders=["weights.restored"], extended=True)
def one_expert_is_never_updated(wrap):
    """It is given its first values again, since a layerwise reload waits for every part of a fused tensor."""
    from safetensors import safe_open
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    stale = "model.layers.3.mlp.experts.5.up_proj.weight"

    @wrap(Qwen3MoeForCausalLM, "load_weights")
    def load(original, model, weights):
        with safe_open(f"{model.config.name_or_path}/model.safetensors", "pt") as first:
            old = first.get_tensor(stale)
        return original(model, ((name, old if name == stale else tensor) for name, tensor in weights))
