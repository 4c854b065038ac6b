"""Which of the user's lines a server must not get: those that do not fit it, and those known to kill or spoil it."""

from dataclasses import dataclass

from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.families.own_traffic.settings import CHAT_ONLY
from vllm_conformance.wire.connection import Connection
from vllm_conformance.wire.rendering import TOKENIZE
from vllm_conformance.wire.request import Request

_SMALLEST_CHUNK = 128
"""Of a prefill, where the server does not show it."""
_NEEDS: dict[str, Feature] = {
    "logprob_token_ids": "chosen_ids",
    "allowed_token_ids": "batched_masks",
    "prompt_logprobs": "prompt_logprobs",
}


def goes_alone(request: Request, target: Target) -> bool:
    """Beside other lines, a seeded prefill could be cut, and a mask could leak."""
    return _must_not_be_cut(request, target) or ("allowed_token_ids" in request.params and target.leaks_masks)


def _must_not_be_cut(request: Request, target: Target) -> bool:
    draws_by_seed = request.params.get("seed", -1) != -1 and request.params.get("temperature") != 0
    return draws_by_seed and not target.has("split_seeded_prompts")


@dataclass(frozen=True)
class Fitness:
    """It asks the server's tokenizer only where the answer could save the engine."""

    target: Target
    connection: Connection

    def misfit(self, request: Request) -> str | None:
        return self._lacking(request) or self._outside_the_vocabulary(request) or self._too_long(request)

    def _lacking(self, request: Request) -> str | None:
        target, params = self.target, request.params
        needs: list[Feature] = [feature for name, feature in _NEEDS.items() if name in params]
        needs += ["chat"] if request.route == "chat" else ["completions"] if request.route == "completions" else []
        needs += ["streams"] if request.streams else []
        if lacking := [feature for feature in needs if not target.has(feature)]:
            return target.absent[lacking[0]]
        if params.get("temperature") != 0 and not target.has("sampling"):
            return f"{target.absent['sampling']}; give a temperature of 0"
        if not target.has("unfiltered") and (params.get("temperature") == 0 or params.get("top_k", 0) <= 0):
            return "with --return-sampling-mask, the server needs a temperature and a top_k above 0; give them"
        if "prompt" in request.extra and "without a tokenizer" in target.absent.get("stop_strings", ""):
            return "the server runs without a tokenizer; give token_ids"
        return None

    def _outside_the_vocabulary(self, request: Request) -> str | None:
        params, model = request.params, self.target.model
        named = [*params.get("stop_token_ids", ()), *params.get("logprob_token_ids", ())]
        named += [*params.get("allowed_token_ids", ()), *map(int, params.get("logit_bias", ()))]
        for place, ids in (("the prompt", request.prompt), ("--sampling", named)):
            if ids and not self._is_a_token(max(ids)):
                known = (
                    f"the vocabulary of {model.vocab_size}" if model else "the tokenizer's; give --model if it is valid"
                )
                return f"{place} has the id {max(ids)}, which is outside {known}"
        return None

    def _is_a_token(self, token_id: int) -> bool:
        target = self.target
        if target.model:
            return token_id < target.model.vocab_size
        if target.is_at_least("0.32") or token_id <= max(target.text_ids):  # From then on, it refuses the others.
            return True
        body = {"model": target.served_name, "tokens": [token_id]}
        return bool(self.connection.ask("/detokenize", body).json().get("prompt"))

    def _too_long(self, request: Request) -> str | None:
        target, minimum = self.target, request.params.get("min_tokens", 0)
        uncut = _must_not_be_cut(request, target)
        if not (request.prompt or minimum or uncut):
            return None  # The server refuses a text that is too long.
        if (length := self._length(request)) is None:
            return "the server cannot count its tokens, so it is not safe to send with a seed or min_tokens"
        if length + max(minimum, 1) > target.context_length:
            wanted = f"min_tokens {minimum}" if minimum else "an output"
            return f"a prompt of {length} tokens leaves no room for {wanted} in the context of {target.context_length}"
        chunk = target.prefill_chunk or (target.context_length if target.has("disruption") else _SMALLEST_CHUNK)
        if uncut and length * request.params.get("n", 1) > chunk:
            advice = "leave out the seed" + ", or give --disruptive" * (not target.prefill_chunk)
            return f"{target.absent['split_seeded_prompts']}, and n times the prompt is over {chunk} tokens; {advice}"
        return None

    def _length(self, request: Request) -> int | None:
        if request.prompt:
            return len(request.prompt)
        body = request.body(self.target.served_name)
        wanted = {name: body[name] for name in ("model", "prompt", "messages", *CHAT_ONLY) if name in body}
        length = self.connection.ask(TOKENIZE, wanted).json().get("count")
        return length if isinstance(length, int) else None
