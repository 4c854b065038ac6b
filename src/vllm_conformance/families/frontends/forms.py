"""Parameters as trainers write them, which a frontend with a typed parser may refuse."""

from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import GREEDY
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.request import Request


@st.composite
def awkward_forms(draw: st.DrawFn, target: Target) -> list[Request]:
    """Valid JSON that a typed parser may not expect: a negative count, and ids as the keys of an object."""
    (word,) = draw(words(target, 1))
    forms: list[dict[str, Any]] = [{"top_k": -1}, {"logit_bias": {str(word.id): 1.0}}]
    plain = [target.saying(route, [word]).with_params(**GREEDY, max_tokens=1) for route in target.routes]
    return [request.with_params(**form) for request in plain for form in forms]
