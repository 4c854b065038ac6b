"""Token ids and prompts."""

from functools import cache

from hypothesis import strategies as st

from vllm_conformance.contract.target import Target, Word
from vllm_conformance.resources import FIXTURES
from vllm_conformance.wire.request import Request, Route

_STRIDE = 23  # Keeps the prompts of one simplest case apart from each other.


@cache
def prose() -> list[str]:
    return (FIXTURES / "prose.txt").read_text(encoding="utf-8").splitlines()


def highest_id(target: Target) -> int:
    """The model's last id, which a padded vocabulary puts beyond the tokenizer's; without facts, the last one seen."""
    return target.model.vocab_size - 1 if target.model else max(target.text_ids)


def special_ids(target: Target) -> list[int]:
    if target.model and target.model.special_ids:
        return target.model.special_ids
    return target.chat_frame.ids_before[:1] if target.chat_frame else [0]


def words(target: Target, count: int, nth: int = 0) -> st.SearchStrategy[list[Word]]:
    """A strategy for distinct words. `nth` gives the requests of one batch different simplest examples."""
    turn = (target.seed + nth) % len(target.words)
    return st.permutations(target.words[turn:] + target.words[:turn]).map(lambda shuffled: list(shuffled[:count]))


@st.composite
def real_text(draw: st.DrawFn, target: Target, shortest: int = 4, longest: int = 10, nth: int = 0) -> list[int]:
    """A strategy for the token ids of some English prose."""
    length = draw(st.integers(shortest, longest))
    start = (draw(st.integers(0, len(target.text_ids))) + target.seed + nth * _STRIDE) % (len(target.text_ids) - length)
    return target.text_ids[start : start + length]


def long_text(target: Target, length: int, nth: int = 0) -> st.SearchStrategy[list[int]]:
    """Real text of any length, starting over where it runs out."""
    ids = target.text_ids
    starts = st.integers(0, len(ids)).map(lambda start: start + target.seed + nth * _STRIDE)
    return starts.map(lambda start: [ids[(start + offset) % len(ids)] for offset in range(length)])


def one_token(target: Target) -> st.SearchStrategy[list[int]]:
    return st.lists(st.integers(0, highest_id(target)), min_size=1, max_size=1)


def any_ids(target: Target) -> st.SearchStrategy[list[int]]:
    return st.lists(st.integers(0, highest_id(target)), min_size=1, max_size=8).map(lambda ids: [*ids, 1])


def special(target: Target) -> st.SearchStrategy[list[int]]:
    some = st.lists(st.sampled_from(special_ids(target)), min_size=1, max_size=4)
    return some.map(lambda ids: [*ids, *target.eos_ids[:1]])


def highest(target: Target) -> st.SearchStrategy[list[int]]:
    top = highest_id(target)
    return st.lists(st.integers(0, 300).map(lambda below: top - below), max_size=3).map(lambda ids: [*ids, top])


def repeats(target: Target) -> st.SearchStrategy[list[int]]:
    return st.builds(lambda token, count: [token] * count, st.sampled_from(target.text_ids), st.integers(6, 16))


SHORT_PROMPTS = (one_token, special, highest, repeats, real_text, any_ids)


@st.composite
def text_requests(draw: st.DrawFn, target: Target, route: Route, nth: int = 0) -> Request:
    """A few words of real text, with no parameters yet."""
    if route != "chat":
        return Request(route, draw(real_text(target, nth=nth)))
    line = prose()[(draw(st.integers(0, len(prose()) - 1)) + target.seed + nth) % len(prose())]
    return target.chat(" ".join(line.split()[: draw(st.integers(2, 5))]))


@st.composite
def block_edge_lengths(draw: st.DrawFn, target: Target) -> list[int]:
    """One above, on and one below the end of a KV block; none if a block does not fit the context."""
    blocks = min((target.context_length - 16) // target.block_size, 8)
    if blocks < 1:
        return []
    edge = draw(st.integers(1, blocks)) * target.block_size
    # The simplest case leaves out the one below: the context's last token is one, in every run.
    return [edge + 1, edge, *([edge - 1] if edge > 1 and draw(st.booleans()) else [])]
