"""What a `sampling_mask` must hold: by the logprobs in its own reply, and by the model's scores from another pass.

A trainer normalises its own logprobs over the mask, so one id too many or too few skews its importance ratios. Prompt
logprobs list 20 tokens, so of a larger mask only the best 20 ids and the least size are checked.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from vllm_conformance.checks.closeness import Comparison, expect_close
from vllm_conformance.checks.rescoring import scoring_request
from vllm_conformance.checks.survival import harmless
from vllm_conformance.checks.survivors import Head
from vllm_conformance.contract.expect import Violation, expect
from vllm_conformance.contract.symptom import symptom
from vllm_conformance.contract.target import Target
from vllm_conformance.strategies.parameters import scored
from vllm_conformance.strategies.tokens import real_text, words
from vllm_conformance.wire.completion import MASKED, Completion, Position, Reply
from vllm_conformance.wire.connection import error_message
from vllm_conformance.wire.masks import AS_WRITTEN, STAND_IN_TOP_K, Mask, outputs_with_masks
from vllm_conformance.wire.request import NEUTRAL, Request
from vllm_conformance.wire.server import Server
from vllm_conformance.wire.traces import TRACE

_MOST_ALTERNATIVES = 20
_WIDE_TOP_K = 2100
"""vLLM sends a mask of more than 2,048 ids from the GPU in another form."""
_LEAST_PLAIN_TEMPERATURE = 0.05
"""Below this, or under a bias or a penalty, a token that was kept can score less than the filler -9999."""
_NEVER_BY_CHANCE = 1e-6
_SHIFTS = (0.0, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 4.0, 8.0)
"""In nats. By one of these the model's scores would have to be off, for a mask to be right."""


def aligned(replies: Iterable[Reply]) -> Iterator[tuple[Completion, list[Mask]]]:
    """The sampled outputs whose every token is in a mask of its own. `sampling.mask` reports the others."""
    for reply in replies:
        for output, masks in outputs_with_masks(reply):
            if len(masks) == len(output.token_ids) and all(map(list.__contains__, masks, output.token_ids)):
                yield output, masks


def expect_a_mask_for_each_token(output: Completion, masks: list[Mask]) -> None:
    if not expect(output).equal("number of masks", observed=len(masks), expected=len(output.token_ids)):
        return
    for index, (token_id, mask) in enumerate(zip(output.token_ids, masks, strict=True)):
        # A trace overrules the draw, and leaves the mask as it was.
        holds = (token_id in mask or TRACE in output.params) and len(set(mask)) == len(mask)
        expect(output, where=f"position {index}").that(
            "mask", holds, expected=f"distinct ids, with the sampled {token_id}", observed=mask
        )


def expect_normalised(output: Completion, masks: list[Mask], target: Target) -> None:
    is_plain = output.request.leaves_scores_alone and output.params.get("temperature", 1) >= _LEAST_PLAIN_TEMPERATURE
    for index, position in enumerate(output.positions):
        listed = _listed(position)
        if listed is None:
            continue
        check, mask = expect(output, where=f"position {index}"), set(masks[index])
        unmasked = {token_id for token_id, logprob in listed.items() if logprob > MASKED}
        # A list that reaches a masked token has shown all the others.
        shows_all = is_plain and len(unmasked) < len(listed)
        agree = unmasked == mask if shows_all else unmasked <= mask
        if not check.that("listed ids in the mask", agree, expected=sorted(unmasked), observed=sorted(mask)):
            continue
        # No token that the list leaves out scores more than the last of its best.
        others = [logprob for token_id, logprob in listed.items() if token_id != position.own.token_id]
        mass = sum(math.exp(min(logprob, 1.0)) for logprob in listed.values())
        most = mass + len(mask - listed.keys()) * math.exp(min([0.0, *others]))
        slack = target.tolerance.slack
        observed = f"{mass:.5g}" if most == mass else f"between {mass:.5g} and {most:.5g}"
        check.that("probability mass in the mask", mass - slack <= 1 <= most + slack, expected=1, observed=observed)


def _listed(position: Position) -> dict[int, float] | None:
    """`None` if the labels cannot be right, which another clause reports."""
    listed, own = position.by_token, position.own
    return None if listed is None or own.token_id is None else listed | {own.token_id: own.logprob}


@st.composite
def filtered(draw: st.DrawFn, target: Target) -> list[Request]:
    """Each filter with logprobs and without, which take different ways through the sampler, all in one batch."""
    hot = {"temperature": draw(st.sampled_from([2.0, 1.0, 1.5]))}
    settings: list[dict[str, Any]] = [
        hot | {"top_k": draw(st.sampled_from([2, 3, 8]))},
        hot | {"top_k": 12, "top_p": draw(st.sampled_from([0.7, 0.3, 0.9]))},
        *[hot | {"top_k": STAND_IN_TOP_K, "min_p": draw(st.sampled_from([0.3, 0.1, 0.6]))}] * target.has("min_p"),
    ]
    base = NEUTRAL | scored(target, 10) | {"max_tokens": draw(st.integers(16, 24))}
    batch = [
        Request("generate", draw(real_text(target, nth=2 * nth + turn)), base | setting).with_params(**asking)
        for nth, setting in enumerate(settings)
        for turn, asking in enumerate([{}, {"logprobs": None}])
    ]
    batch += [
        batch[0].with_params(max_tokens=4, n=2),
        *[batch[2].with_params(max_tokens=4).streamed(usage=True)] * target.has("streams"),
    ]
    batch.append(batch[1].with_params(top_k=1))
    brief = batch[0].with_params(max_tokens=2, top_k=STAND_IN_TOP_K)
    if target.model:
        batch.append(brief.with_params(top_k=min(_WIDE_TOP_K, target.model.vocab_size // 2), max_tokens=1))
    if not target.leaks_masks:
        stop, *others = (word.id for word in draw(words(target, 4)))
        batch.append(brief.with_params(allowed_token_ids=[stop, *others], stop_token_ids=[stop], min_tokens=1))
    return batch


def expect_exact_masks(server: Server, target: Target, case: Sequence[Request]) -> None:
    by_filter: dict[str, list[tuple[Completion, list[Mask]]]] = defaultdict(list)
    for output, masks in aligned(reply for reply in server.send(case) if reply.readable):
        params = output.params
        if "allowed_token_ids" in params:
            _expect_the_allowed_ids(output, masks)
            continue
        name = "top_p" if params["top_p"] < 1 else "min_p" if params["min_p"] else "top_k"
        if name != "top_k" or _expect_k_ids(output, masks, target):
            by_filter[name].append((output, masks))
    for name, outputs in by_filter.items() if target.has("prompt_logprobs") else ():
        if not _expect_the_models_best(server, target, name, outputs):
            return


def _expect_the_allowed_ids(output: Completion, masks: list[Mask]) -> None:
    params = output.params
    for index, mask in enumerate(masks):
        held_back = params["stop_token_ids"] if index < params["min_tokens"] else ()
        expect(output, where=f"position {index}").equal(
            "mask under allowed_token_ids",
            observed=sorted(mask),
            expected=sorted(set(params["allowed_token_ids"]).difference(held_back)),
        )


def _expect_k_ids(output: Completion, masks: list[Mask], target: Target) -> bool:
    """At least k, and any more tie with the k-th, as far as the same reply lists them."""
    top_k, held = output.params["top_k"], True
    for index, mask in enumerate(masks):
        check = expect(output, where=f"position {index}")
        held &= check.at_least("ids in a mask under top_k", observed=len(mask), limit=top_k)
        # The last place of a list depends on what was drawn.
        best = output.positions[index].best_first[:-1] if output.positions else []
        if len(best) > top_k and best[-1] < (edge := best[top_k - 1] - target.tolerance.slack):
            tied = sum(logprob >= edge for logprob in best)
            held &= check.at_most("ids in a mask under top_k", observed=len(mask), limit=tied)
    return held


def _expect_the_models_best(
    server: Server, target: Target, name: str, outputs: list[tuple[Completion, list[Mask]]]
) -> bool:
    """What a filter removed has no score in its reply, so the output is scored again as a prompt."""
    count = min(_MOST_ALTERNATIVES, target.max_logprobs)
    rescored = server.send([scoring_request(each.prompt_ids + each.token_ids, count) for each, _ in outputs])
    comparisons, surplus = [], []
    for (output, masks), again in zip(outputs, rescored, strict=True):
        pairs = list(zip(masks, again.prompt_positions[len(output.prompt_ids) - 1 :], strict=False))
        if name == "top_k" and not output.positions and output.params["top_k"] < count:
            surplus += [(output, _surplus(len(mask), position, output.params["top_k"])) for mask, position in pairs]
        rows = [_shift(set(mask), position, count, output.params, target) for mask, position in pairs]
        comparisons.append(Comparison(output, again, rows))
    if surplus and not _expect_only_ties(surplus):
        return False
    cause = f"the masks do not hold what {name} keeps; a negative difference means too few ids"
    return expect_close("scores at the edge of a mask", comparisons, target.tolerance, lambda failing: cause)


def _surplus(size: int, position: Position, top_k: int) -> int:
    """1 if the mask claims a tie at the k-th place that the other pass lacks, and -1 the other way round."""
    best = position.best_first
    return (size > top_k) - (len(best) > top_k and best[top_k - 1] == best[top_k])


def _expect_only_ties(surplus: list[tuple[Completion, int]]) -> bool:
    """Without logprobs, an id too many looks like a tie. But noise breaks a tie as often as it makes one."""
    made, broken = (sum(each == sign for _, each in surplus) for sign in (1, -1))
    chance = sum(math.comb(made + broken, fewer) for fewer in range(broken + 1)) / 2 ** (made + broken)
    return expect(max(surplus, key=lambda each: each[1])[0], cause="top_k keeps too many ids").that(
        "masks with more ids than top_k",
        chance > _NEVER_BY_CHANCE,
        expected="only where the k-th score ties",
        observed=f"{made} of {len(surplus)} where it does not",
    )


def _shift(mask: set[int], position: Position, count: int, params: dict[str, Any], target: Target) -> list[float]:
    """How far the scores must at least have moved between the passes: negative if the mask lacks an id, and positive
    if it has one too many. Noise does each as often as the other."""
    best = sorted(position.alternatives, key=lambda each: -each.logprob)[:count]
    ids, scores = [each.token_id for each in best], [each.logprob for each in best]
    shift = 0.0
    for slack in _SHIFTS:
        head = Head.of(scores, params["temperature"], slack + target.tolerance.slack, normalised=True)
        least, most = head.kept(params)
        too_few, too_many = not mask.issuperset(ids[:least]), most < len(ids) and not mask.issubset(ids[:most])
        if not (too_few or too_many):
            break
        shift = -slack if too_few else slack
    return [shift]


def without_top_k(target: Target) -> st.SearchStrategy[list[Request]]:
    """Greedy and sampled, if the probes found such a request refused."""
    requests = [harmless(target).with_params(temperature=each, top_k=0) for each in (0.0, 1.0)]
    return st.just([] if target.has("unfiltered") else [replace(each, headers={AS_WRITTEN: "1"}) for each in requests])


@symptom("mask-refusal-is-500")
def _refused_with_500(reply: Reply, violation: Violation, target: Target) -> bool:
    is_blank = reply.exchange.status == 500 and not error_message(reply.exchange.response)
    return is_blank and target.has("sampling_mask") and reply.request.params.get("top_k") == 0


@symptom("streamed-masks-dropped")
def _streamed_masks_dropped(reply: Reply, violation: Violation, target: Target) -> bool:
    return reply.request.streams and not any(masks for _, masks in outputs_with_masks(reply))
