"""The known faults that `adapters.` meets."""

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.wire import adapters
from vllm_conformance.wire.completion import Reply


def _may_mix(target: Target) -> bool:
    """Outside dev mode a server does not name its device, but the probes spare one that seems to be on a CPU."""
    return target.on_a_cpu or not target.has("prompt_logprobs")


@symptom("base-request-gets-an-adapter")
def _has_an_adapters_numbers(reply: Reply, violation: Violation, target: Target) -> bool:
    """The exchanges are the reply, the base model's answer and, if there is one, the answer that the reply fits."""
    fits_an_adapter = any(each.policies[0].policy.adapter for each in violation.exchanges[2:])
    # Unless ours fill every slot, the last may hold one that we do not know: even an unloaded adapter stays there.
    fill_the_slots = target.adapter_slots is not None and len(target.adapters) >= target.adapter_slots
    return _may_mix(target) and (fits_an_adapter or not fill_the_slots)


def _loads(violation: Violation, field: str) -> set[str]:
    return {each.request[field] for each in violation.exchanges if each.path == adapters.LOAD}


@symptom("reloaded-adapter-keeps-cache")
def _same_name_and_folder(reply: Reply, violation: Violation, target: Target) -> bool:
    return len(_loads(violation, "lora_name")) == len(_loads(violation, "lora_path")) == 1


@symptom("adapter-cache-keyed-by-name")
def _same_name_and_another_folder(reply: Reply, violation: Violation, target: Target) -> bool:
    return len(_loads(violation, "lora_name")) == 1 and len(_loads(violation, "lora_path")) == 2


@symptom("load-swaps-running-adapters")
def _right_until_the_load(reply: Reply, violation: Violation, target: Target) -> bool:
    """The first token came before the load, so it has to agree with the adapter's own answer."""
    answer, own = reply.only, target.dialect.read(violation.exchanges[1]).only
    if not (answer and own):
        return False
    return abs(answer.positions[0].own.logprob - own.positions[0].own.logprob) <= target.tolerance.token


@symptom("render-knows-no-adapter")
def _no_such_model(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.exchange.status == 404 and f"`{reply.exchange.request['model']}` does not exist" in reply.answer


@symptom("reload-with-lora-kills")
def _reload_refused(reply: Reply, violation: Violation, target: Target) -> bool:
    is_a_reload = reply.exchange.request.get("method") == "reload_weights"
    return is_a_reload and reply.exchange.status == 500 and (bool(target.adapters) or target.updating.has_lora)
