"""`logprobs.`: requests whose logprobs are compared with another answer."""

from hypothesis import strategies as st

from vllm_conformance.contract.expect import Violation
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY, scored
from vllm_conformance.strategies.texts import chat_routes, text_batch
from vllm_conformance.strategies.tokens import long_text, words
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.request import NEUTRAL, Request, Route

_LONGEST_RESCORED = 1024


def greedy_texts(target: Target) -> st.SearchStrategy[list[Request]]:
    routes: list[Route] = ["generate", "generate", "generate", *chat_routes(target)]
    return text_batch(target, routes, GREEDY | scored(target, 10) | {"max_tokens": 6})


@st.composite
def unfiltered_samples(draw: st.DrawFn, target: Target) -> list[Request]:
    """Neutral settings, under which raw and processed logprobs are the same, in each shape that trainers ask for."""
    routes: list[Route] = ["generate", "generate", "generate", "generate", "chat"]
    shapes = [
        {"max_tokens": 20},
        scored(target, 0),
        scored(target, 1),
        {"n": min(2, target.max_choices)},
        {"prompt_logprobs": 0},
    ]
    base = NEUTRAL | scored(target, 20) | {"max_tokens": 8}
    texts = draw(text_batch(target, routes, base))
    batch = [request.with_params(**shape) for request, shape in zip(texts, shapes, strict=False)]
    if target.nightly:
        # Prompt logprobs take full-vocabulary logits for a whole chunk, so this stays far below a long context.
        length = draw(st.integers(8, min(target.context_length - 16, _LONGEST_RESCORED)))
        batch.append(Request("generate", draw(long_text(target, length)), base))
    if not target.has("reference"):  # It scores far longer prompts, for less.
        batch.append(target.of_length("generate", min(129, target.context_length // 2)).with_params(**base))
    if not target.mode.processed:
        (stop,) = draw(words(target, 1))
        batch.append(texts[0].with_params(**target.confining([stop.id]), stop_token_ids=[stop.id]))
    return batch


def one_text_a_route(target: Target) -> st.SearchStrategy[list[Request]]:
    return text_batch(target, target.routes, {})


@symptom("alternatives-mislabelled")
def _alternatives_mislabelled(reply: Reply, violation: Violation, target: Target) -> bool:
    positions = [position for completion in reply.completions for position in completion.positions]
    return all(other.token_id == position.own.token_id for position in positions for other in position.alternatives)


@symptom("chosen-ids-cut")
def _chosen_ids_cut(reply: Reply, violation: Violation, target: Target) -> bool:
    asked = reply.request.params.get("logprobs")
    return asked is not None and violation.observed == violation.expected[: max(asked, 1)]


@symptom("chosen-ids-ignored")
def _chosen_ids_ignored(reply: Reply, violation: Violation, target: Target) -> bool:
    return "logprobs" not in reply.request.params and all(each.logprobs is None for each in reply.completions)
