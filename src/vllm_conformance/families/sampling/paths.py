"""A quiet batch for each way in which vLLM samples, and how one is sent again until its doubts are settled.

The engine picks its sampler by the whole batch: whether any request in it is greedy, has a seed, asks for logprobs, or
sets a penalty or one of the filters, and whether it has more than 64 rows.

On a GPU, for example, one seeded or greedy request takes the batch away from FlashInfer. So these clauses have the
server to themselves. Other users' requests can still move a batch onto another sampler, but cause no false alarm.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.contract.target import OVERWHELMING_BIAS, Target
from vllm_conformance.families.sampling.doubts import Doubts, case_threshold
from vllm_conformance.strategies.parameters import scored, seeds
from vllm_conformance.strategies.tokens import words
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.steps import Step, Steps

FULL_LIST = 20
"""A request for this many alternatives is also tested for small errors, which take more draws."""

_HOT = {"temperature": 2.0}
_COOL = {"temperature": 0.3}  # The listed tokens then hold nearly all the mass, so its last hundredth is among them.
_FINE = {"logprobs": FULL_LIST}
_LONGEST_OUTPUT = 48
_SEEDS_A_ROUND = 100
_SMALL_VOCABULARY = 8000
_SLOW = 0.005


def _prompt(chance: random.Random, target: Target, seeded: bool) -> list[int]:
    """Unrelated tokens leave the model unsure. There are three, since on the first two of a context rounding can move a
    trained model by several nats. One word serves where a seeded prompt must not be split."""
    if seeded and not target.has("split_seeded_prompts"):
        return [chance.choice(target.words).id]
    return chance.choices(target.text_ids, k=3)


class _Rows:
    """Makes the samples of one case."""

    def __init__(self, draw: st.DrawFn, target: Target, length: int) -> None:
        self._target = target
        self._random = random.Random(f"{target.seed}/{draw(st.integers(0, 2**32))}")
        self._base = NEUTRAL | scored(target, 8) | {"max_tokens": draw(st.integers(length, 2 * length))}
        self._seed = draw(seeds) + self._random.getrandbits(40)
        self._word = draw(words(target, 1))

    def __call__(self, rows: int, *settings: dict[str, Any], seeded: bool = False, n: int = 4) -> list[Request]:
        """So many rows with each of the settings, in turns."""
        n = min(n, rows, self._target.max_choices)
        batch = []
        for setting in self._possible(settings) * (rows // n):
            request = Request("generate", _prompt(self._random, self._target, seeded), self._base)
            batch.append(request.with_params(**setting, n=n if n > 1 else None, seed=self._seed if seeded else None))
            self._seed += n
        return batch

    def on_chat(self, rows: int, *settings: dict[str, Any]) -> list[Request]:
        """On generate, if the server has no chat."""
        chat, batch = self._target.saying("chat", self._word), self(rows, *settings)
        return [chat.with_params(**each.params) for each in batch] if self._target.has("chat") else batch

    def _possible(self, settings: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        most = self._target.max_logprobs
        possible = [each for each in settings if "min_p" not in each or self._target.has("min_p")]
        return [each | {"logprobs": min(each["logprobs"], most)} if each.get("logprobs") else each for each in possible]


def _steps(*batches: list[Request]) -> Steps:
    return [Step.send(*batch) for batch in batches if batch]


@st.composite
def filtered(draw: st.DrawFn, target: Target) -> Steps:
    """Hot, so that the last token which a filter keeps is a likely one."""
    rows = _Rows(draw, target, 6)
    two, top_k = _HOT | {"top_k": 2}, _HOT | {"top_k": draw(st.sampled_from([3, 4, 6]))}
    top_p = {"top_p": draw(st.sampled_from([0.5, 0.4, 0.6]))}
    min_p = _HOT | {"min_p": draw(st.sampled_from([0.4, 0.3, 0.6]))}
    both = _HOT | {"top_k": 5, "top_p": draw(st.sampled_from([0.6, 0.8]))}
    wide = _HOT | {"top_k": draw(st.sampled_from([12, 16])), "top_p": draw(st.sampled_from([0.95, 0.9]))}
    # The neighbours come first and last longer, so that the batch is full. A GPU's steps are short, and its rows cheap.
    neighbours, lasting = (20, 8) if target.on_a_cpu or target.seconds_per_token > _SLOW else (68, 32)
    around = {"logprobs": None, "max_tokens": lasting}
    crowd = [
        *rows(1, around | {"temperature": 0.0}, around | {"presence_penalty": 1.0}),
        *rows(neighbours, around | _HOT),
        *rows(12, *(each | {"max_tokens": 3} for each in (two, top_p, both, min_p))),
    ]
    return _steps(
        rows(4, top_k) + rows(8, _HOT | _FINE | {"top_k": 17}),
        rows(8, top_p | _FINE),
        rows.on_chat(4, both) + rows(8, wide | _FINE),
        rows.on_chat(4, min_p) + rows(4, min_p | _FINE),
        rows(4, top_k, top_p, min_p, seeded=True),
        crowd,
        rows(1, two),
        rows(1, both),
        rows(4, *(each | {"logprobs": None} for each in (two, both)), n=1) if target.has("prompt_logprobs") else [],
    )


@st.composite
def unfiltered(draw: st.DrawFn, target: Target) -> Steps:
    rows = _Rows(draw, target, 8)
    narrow: list[dict[str, Any]] = [{"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.9}, {"temperature": 0.0}]
    # Their neighbours come first and last longer, so that no step is without them.
    beside = rows(1, *narrow) + [each.with_params(max_tokens=4) for each in rows(8, _HOT) + rows.on_chat(4, _HOT)]
    return _steps(
        rows(16, _COOL | _FINE),
        rows(8, _COOL | {"logprobs": 16}, seeded=True),
        beside,
        draw(_across_the_vocabulary(target)),
    )


@st.composite
def _across_the_vocabulary(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each is forced to one id: the first, the last, and some between, odd and even."""
    last = min(target.model.tokenizer_size, target.model.vocab_size) - 1 if target.model else max(target.ordinary_ids)
    stride = last // 8 | 1
    start = (draw(st.integers(0, stride)) + target.seed) % stride
    params = NEUTRAL | {"max_tokens": 1, "ignore_eos": True}
    return [
        Request("generate", [target.words[0].id], params | {"logit_bias": {str(token_id): OVERWHELMING_BIAS}})
        for token_id in sorted({0, *range(start, last, stride), last})
        if target.has("logit_bias")
    ]


@st.composite
def side_by_side(draw: st.DrawFn, target: Target) -> Steps:
    """Hot, so that two samples seldom meet by chance: as choices and as requests, with seeds that follow each other."""
    rows = _Rows(draw, target, 8)
    return _steps(
        rows(8, _HOT) + rows(8, _HOT, n=1),
        rows(4, _HOT, seeded=True) + rows(4, _HOT, seeded=True, n=1) + rows(4, _HOT, n=1),
        rows(4, _wide_top_k(target)) + rows(4, _wide_top_k(target), n=1),
    )


@st.composite
def hot_samples(draw: st.DrawFn, target: Target) -> Steps:
    """A small vocabulary has little mass beyond its best thousand tokens, so it takes many more draws."""
    rows, unscored = _Rows(draw, target, 12), {"logprobs": None}
    small = target.model is not None and target.model.vocab_size < _SMALL_VOCABULARY
    return _steps(rows(64 if small else 4, _HOT | unscored), rows(8 if small else 4, _wide_top_k(target) | unscored))


def _wide_top_k(target: Target) -> dict[str, Any]:
    return _HOT | {"top_k": 10_000 if target.model and target.model.vocab_size > 20_000 else 1000}


def describe(batch: Sequence[Request]) -> str:
    """What decides which sampler a batch gets."""
    features = {
        "greedy requests": any(not each.params["temperature"] for each in batch),
        "seeds": any("seed" in each.params for each in batch),
        "no logprobs": all("logprobs" not in each.params for each in batch),
    }
    rows, having = sum(each.params.get("n", 1) for each in batch), " and ".join(filter(features.get, features))
    return "alone" if rows == 1 else f"in a batch of {rows}" + f" with {having}" * bool(having)


def on_each_path(
    server: Server, target: Target, case: Steps, check: Callable[[Server, Target, list[Request], Doubts], None]
) -> None:
    """A proof takes many requests, so the first ends the case."""
    threshold = case_threshold(server)
    for step in case:
        check(server, target, step.requests, doubts := Doubts(threshold))
        if doubts.proved:
            break


def settle(
    server: Server,
    target: Target,
    batch: Sequence[Request],
    doubts: Doubts,
    weigh: Callable[[list[Completion]], None],
    times: int,
    afresh: bool = False,
) -> None:
    """Sends the batch, and more like it while `weigh` leaves a doubt open that so many `times` its tokens could prove.

    With `afresh`, it starts with those, since the batch itself has been weighed.
    """
    tokens, most_tokens = 0, times * sum(each.params.get("n", 1) * each.params["max_tokens"] for each in batch)
    for requests in islice(_rounds(batch, target), afresh, None):
        completions = server.complete(requests)
        weigh(completions)
        tokens += sum(len(each.token_ids) for each in completions)
        if not (completions and 0 < tokens < most_tokens and doubts.worth_more(most_tokens / tokens)):
            break
    doubts.report()


def _rounds(batch: Sequence[Request], target: Target) -> Iterator[Sequence[Request]]:
    """The rows stay as many, since their number may pick the sampler. Prompts and seeds are new, and outputs grow."""
    yield batch
    prompts = random.Random(repr(batch))
    for nth in count(1):
        requests = []
        for request in batch:
            length, seed = request.params["max_tokens"], request.params.get("seed")
            prompt = _prompt(prompts, target, seed is not None) if request.route == "generate" else request.prompt
            requests.append(
                replace(request, prompt=prompt).with_params(
                    max_tokens=max(length, min(length << nth // 3, _LONGEST_OUTPUT)),
                    seed=None if seed is None else seed + nth * _SEEDS_A_ROUND,
                )
            )
        yield requests
