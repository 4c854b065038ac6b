"""What the run really sent and got answers to, counted from its recording."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from vllm_conformance.strategies.sampling import PARAMETERS
from vllm_conformance.target import Target
from vllm_conformance.wire.completion import Reply, completions_of


def _prompt_kinds(target: Target) -> dict[str, Callable[[list[int]], bool]]:
    block = target.block_size
    pairs_of_text = set(itertools.pairwise(target.text_ids))
    kinds: dict[str, Callable[[list[int]], bool]] = {
        "one token": lambda ids: len(ids) == 1,
        "id 0": lambda ids: 0 in ids,
        "repeats": lambda ids: len(ids) > 2 and len(set(ids)) == 1,
        "real text": lambda ids: len(ids) > 2 and pairs_of_text.issuperset(itertools.pairwise(ids)),
        "one below a block edge": lambda ids: len(ids) % block == block - 1,
        "on a block edge": lambda ids: len(ids) % block == 0,
        "one above a block edge": lambda ids: len(ids) > block and len(ids) % block == 1,
        "one below the context limit": lambda ids: len(ids) == target.context_length - 1,
    }
    model = target.model
    kinds["special ids"] = lambda ids: model is not None and not set(ids).isdisjoint(model.special_ids)
    kinds["highest id"] = lambda ids: model is not None and model.vocab_size - 1 in ids
    return kinds


def coverage(replies: Sequence[Reply], target: Target) -> dict[str, Any]:
    valid = (reply for reply in replies if not reply.exchange.sender.startswith("errors."))
    answered = [reply for reply in valid if reply.readable]
    completions = completions_of(answered)
    prompts = [reply.request.prompt for reply in answered if reply.request.route == "generate"]
    kinds = {kind: sum(map(matches, prompts)) for kind, matches in _prompt_kinds(target).items()}
    sent = [sorted(PARAMETERS.intersection(reply.request.params)) for reply in answered]
    times_set = Counter(name for names in sent for name in names)
    pairs = {pair for names in sent for pair in itertools.combinations(names, 2)}
    generated = sum(len(completion.token_ids) for completion in completions)
    return {
        "summary": (
            f"{len(answered)} replies, {generated} generated tokens, "
            f"{len(times_set)} of {len(PARAMETERS)} sampling parameters in {len(pairs)} pairs, "
            f"{sum(map(bool, kinds.values()))} of {len(kinds)} kinds of prompt"
        ),
        "routes": dict(Counter(reply.request.label for reply in answered)),
        "generated_tokens": generated,
        "longest_prompt": max((len(reply.prompt_ids) for reply in answered), default=0),
        "prompts": kinds,
        "parameters": {
            name: {"set": times_set[name], "omitted": len(answered) - times_set[name]} for name in sorted(PARAMETERS)
        },
        "parameter_pairs": len(pairs),
        "finish_reasons": dict(Counter(str(completion.finish_reason) for completion in completions)),
    }


def drift(replies: Sequence[Reply]) -> list[str]:
    return sorted({f"{reply.request.route}: {path}" for reply in replies for path in reply.unknown_fields})
