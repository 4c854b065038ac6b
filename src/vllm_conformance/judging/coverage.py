"""What the run really sent and got answers to, counted from its recording."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm_conformance.contract.target import Target
from vllm_conformance.judging.depth import DepthReached
from vllm_conformance.strategies.parameters import PARAMETERS
from vllm_conformance.wire.completion import Reply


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


@dataclass
class Coverage:
    routes: Counter[str] = field(default_factory=Counter)
    prompts: Counter[str] = field(default_factory=Counter)
    parameters: Counter[str] = field(default_factory=Counter)
    finish_reasons: Counter[str] = field(default_factory=Counter)
    combinations: set[frozenset[str]] = field(default_factory=set)
    drift: set[str] = field(default_factory=set)
    generated: int = 0
    longest_prompt: int = 0
    depth: DepthReached = field(default_factory=DepthReached)

    def add(self, replies: Sequence[Reply], target: Target) -> None:
        kinds = _prompt_kinds(target)
        self.drift.update(drift(replies))
        for reply in replies:
            request = reply.request
            if not reply.readable or reply.exchange.sender.startswith("errors."):
                continue
            self.routes[request.label] += 1
            self.depth.add(reply)
            if request.route == "generate":
                self.prompts.update(kind for kind, matches in kinds.items() if matches(request.prompt))
            # Other senders set a grammar too, but none of them looks at whether it is obeyed.
            unjudged = () if reply.exchange.sender == "tools.grammar" else ("structured_outputs",)
            self.parameters.update(names := PARAMETERS.intersection(request.params).difference(unjudged))
            self.combinations.add(names)
            self.finish_reasons.update(str(completion.finish_reason) for completion in reply.completions)
            self.generated += sum(len(completion.token_ids) for completion in reply.completions)
            self.longest_prompt = max(self.longest_prompt, len(reply.prompt_ids))

    def merge(self, other: "Coverage") -> None:
        self.routes += other.routes
        self.prompts += other.prompts
        self.parameters += other.parameters
        self.finish_reasons += other.finish_reasons
        self.combinations |= other.combinations
        self.drift |= other.drift
        self.generated += other.generated
        self.longest_prompt = max(self.longest_prompt, other.longest_prompt)
        self.depth.merge(other.depth)

    def to_json(self, target: Target) -> dict[str, Any]:
        answered, times_set = self.routes.total(), self.parameters
        kinds = {kind: self.prompts[kind] for kind in _prompt_kinds(target)}
        pairs = {pair for names in self.combinations for pair in itertools.combinations(sorted(names), 2)}
        return {
            "summary": (
                f"{answered} replies, {self.generated} generated tokens, "
                f"{len(times_set)} of {len(PARAMETERS)} sampling parameters in {len(pairs)} pairs, "
                f"{sum(map(bool, kinds.values()))} of {len(kinds)} kinds of prompt"
            ),
            "routes": dict(self.routes),
            "generated_tokens": self.generated,
            "longest_prompt": self.longest_prompt,
            "prompts": kinds,
            "parameters": {
                name: {"set": times_set[name], "omitted": answered - times_set[name]} for name in sorted(PARAMETERS)
            },
            "parameter_pairs": len(pairs),
            "finish_reasons": dict(self.finish_reasons),
        }


def coverage(replies: Sequence[Reply], target: Target) -> dict[str, Any]:
    (counted := Coverage()).add(replies, target)
    return counted.to_json(target)


def drift(replies: Sequence[Reply]) -> list[str]:
    return sorted({f"{reply.request.route}: {path}" for reply in replies for path in reply.unknown_fields})
