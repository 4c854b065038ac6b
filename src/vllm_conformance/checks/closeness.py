"""The statistics that say whether differences between two computations of the same logprobs are only noise.

Each of the tolerance's four limits bounds something else:
- `token`: one token's difference.
- `sequence`: a sequence's mean absolute difference, with room for one token at its limit.
- `mean` and `bias`: the absolute and the signed mean of a pool of tokens, with room for sampling error.

All tokens form one pool. Each route, kind of request and stretch of the context is also a pool, so that the healthy
majority cannot hide a fault in one of them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise

import numpy as np

from vllm_conformance.checks.parting import parting
from vllm_conformance.checks.track import Floats, Integers, Mask, Track
from vllm_conformance.contract.expect import LikelyCause, expect
from vllm_conformance.contract.tolerance import Tolerance
from vllm_conformance.wire.completion import Completion, Reply
from vllm_conformance.wire.own_lines import LINE_HEADER

_STANDARD_ERRORS = 5
"""A pool's room for sampling error. A run judges many pools, and none may fail by chance."""
_FEWEST_TOKENS_FOR_BIAS = 10
_FEWEST_SEQUENCES_FOR_SPREAD = 3
_FEWEST_IN_A_POOL = 40
_FEWEST_IN_A_LATE_POOL = 128
_LONG_PROMPT = 100
_LONG_SEQUENCE = 512
_POSITION_BANDS = (0, 16, 64, 256, 1024, 4096, 16384, 2**31)
_TOKENS_AN_OUTLIER, _SPARE_OUTLIERS, _FEWEST_IN_BULK = 256, 2, 100
"""Among thousands of tokens a healthy server has outliers. So in long outputs one token in 256, and two more, may
exceed the `token` limit. The price is that a single wrong logprob in a long output is not found."""
_SHORTEST_STRETCH = 32
_OUTLIERS_IN_A_STRETCH = 4

Diagnosis = Callable[[list[int]], LikelyCause | str | None]
"""Gives the likely cause, from the indexes of the comparisons that failed."""


@dataclass(frozen=True)
class Comparison:
    """The differences in logprob along one sequence."""

    source: Reply | Completion
    other: Reply | Completion | None
    rows: Sequence[Sequence[float]]
    """At each position: one difference, those of several alternatives, or none."""
    repeats: int = 0
    """How many of the first positions follow a context that another comparison has: the same rounding again."""
    allowance: list[float] | None = None
    """At each position, how much rounding was seen to explain."""
    healthy: Sequence[Sequence[float]] | None = None
    """The rows of a server that only rounds and has noise. The limits are fitted to them."""
    places: Integers | None = None
    """If the rows are not those of every token: the place of each in the output."""

    @cached_property
    def track(self) -> Track:
        start = len(self.source.prompt_ids) if isinstance(self.source, Completion) else 1
        track = Track.of(self.rows, start, self.repeats, self.allowance, self.healthy)
        return track if self.places is None else replace(track, positions=start + self.places[track.positions - start])

    @property
    def sizes(self) -> list[float]:
        return list(self.track.sizes.tolist())

    @property
    def explained(self) -> list[float]:
        return list(self.track.healthy_sizes.tolist())

    @property
    def signed(self) -> list[float]:
        return list(self.track.signed[self.track.fresh].tolist())

    @property
    def about(self) -> list[Reply | Completion]:
        return [self.source, self.other] if self.other else [self.source]

    @property
    def in_bulk(self) -> bool:
        """Its tokens come by the thousand, and among so many a healthy server has outliers."""
        return len(self.track) >= _LONG_SEQUENCE or self.source.exchange.sender.startswith("rollout.")


@dataclass(frozen=True)
class Ruling:
    share: float
    """Of the tolerance that was used up."""
    expected: str
    observed: str
    limit: str = "token"
    """Which of the tolerance's four."""

    @property
    def holds(self) -> bool:
        return self.share <= 1

    def record(self, subject: str, comparison: Comparison, cause: LikelyCause | str | None, where: str = "") -> bool:
        return expect(*comparison.about, where=where, cause=cause).within(
            subject, self.limit, self.share, expected=self.expected, observed=self.observed
        )


def rule_on_sequence(
    differences: Sequence[float] | Floats, tolerance: Tolerance, outliers_above: float = math.inf
) -> Ruling | None:
    """By its mean or its worst token, whichever is nearer its limit.

    In an MoE, a near-tie in the router can move any one token far. So there only the mean counts, after the largest
    differences are dropped: an eighth of the tokens, and one more. It returns `None` if that leaves no token.
    """
    sizes, token = np.abs(differences), tolerance.widening * tolerance.token
    counted = sizes if tolerance.single_tokens_count else np.sort(sizes)[: -1 - math.ceil(len(sizes) / 8)]
    if not len(counted):
        return None
    mean = float(np.minimum(counted, max(token, outliers_above)).mean())
    limit = tolerance.widening * tolerance.sequence + token / len(counted)
    worst = float(sizes.max())
    if tolerance.single_tokens_count and (share := min(worst, outliers_above) / token) > mean / limit:
        return Ruling(share, f"a gap of at most {token:.3g}", f"a gap of {worst:.3g} at position {sizes.argmax()}")
    return Ruling(mean / limit, f"a mean gap of at most {limit:.3g}", f"a mean gap of {mean:.3g}", "sequence")


def rule_on_stretches(track: Track, tolerance: Tolerance) -> Ruling | None:
    """Judges the worst run of 32, 128, 512... tokens, so that a fault in the last percent of a long output is not
    averaged away. In a stretch where rounding makes larger differences, the limit rises with them."""
    token, sequence = tolerance.widening * tolerance.token, tolerance.widening * tolerance.sequence
    sums, healthy = (
        np.concatenate([[0.0], np.cumsum(np.fmin(each, token))])
        for each in (track.sizes, np.nan_to_num(track.explained))
    )
    rulings, width = [], _SHORTEST_STRETCH
    while 2 * width <= len(track):
        means, explained = ((each[width:] - each[:-width]) / width for each in (sums, healthy))
        limits = np.maximum(sequence, 3 * explained) + _OUTLIERS_IN_A_STRETCH * token / width
        at = int(np.argmax(means / limits))
        first, last = track.positions[at], track.positions[at + width - 1]
        observed = f"a mean gap of {means[at]:.3g} at positions {first} to {last}"
        rulings.append(
            Ruling(float(means[at] / limits[at]), f"a mean gap of at most {limits[at]:.3g}", observed, "sequence")
        )
        width *= 4
    return max(rulings, key=lambda each: each.share, default=None)


def rule_on_bias(sequences: Sequence[Sequence[float]], tolerance: Tolerance) -> Ruling | None:
    return _rule_on_bias(np.concatenate([[], *sequences]), _owners(list(map(len, sequences))), tolerance)


def _rule_on_bias(signed: Floats, owners: Integers, tolerance: Tolerance) -> Ruling | None:
    if len(signed) < _FEWEST_TOKENS_FOR_BIAS:
        return None
    bias, error = signed.mean(), signed.std(ddof=1) / math.sqrt(len(signed))
    # Errors within one sequence can move together, so the spread between sequences counts too.
    if (count := np.count_nonzero(np.bincount(owners))) >= _FEWEST_SEQUENCES_FOR_SPREAD:
        residuals = np.bincount(owners, signed - bias)
        error = max(error, math.sqrt(count / (count - 1) * (residuals**2).sum()) / len(signed))
    limit = tolerance.widening * (tolerance.bias + _STANDARD_ERRORS * error)
    observed = f"a bias of {bias:+.3g} over {len(signed)} tokens"
    return Ruling(float(abs(bias) / limit), f"a signed bias within {limit:.3g}", observed, "bias")


def rule_on_mean(sizes: Sequence[float] | Floats, tolerance: Tolerance, distinct: int | None = None) -> Ruling | None:
    """`distinct` counts the different contexts. One that recurs is rounded the same way, and so is no new sample."""
    distinct = len(sizes) if distinct is None else distinct
    if distinct < _FEWEST_TOKENS_FOR_BIAS:
        return None
    mean, error = float(np.mean(sizes)), float(np.std(sizes, ddof=1)) / math.sqrt(distinct)
    limit = tolerance.widening * (tolerance.mean + _STANDARD_ERRORS * error)
    observed = f"a mean gap of {mean:.3g} over {len(sizes)} tokens"
    return Ruling(mean / limit, f"a mean gap of at most {limit:.3g} over all replies", observed, "mean")


def sequence_rulings(comparisons: Sequence[Comparison], tolerance: Tolerance) -> dict[int, Ruling]:
    """By index. A sequence on which rounding does more than on the others gets its own limits."""
    whole = tolerance.fitted(_joined(comparisons).healthy_sizes)
    bulk = np.sort(_joined([each for each in comparisons if each.in_bulk]).sizes)
    outliers = _SPARE_OUTLIERS + len(bulk) // _TOKENS_AN_OUTLIER
    outliers_above = float(bulk[-1 - outliers]) if len(bulk) >= _FEWEST_IN_BULK else math.inf
    rulings = {}
    for index, each in enumerate(comparisons):
        own = whole.fitted(each.track.healthy_sizes)
        wider = replace(whole, token=max(whole.token, own.token), sequence=max(whole.sequence, own.sequence))
        found = [rule_on_sequence(each.track.sizes, wider, outliers_above if each.in_bulk else math.inf)]
        found += [rule_on_stretches(each.track, wider)] if each.in_bulk else []
        if ruling := max(filter(None, found), key=lambda ruling: ruling.share, default=None):
            rulings[index] = ruling
    return rulings


def pooled_rulings(comparisons: Sequence[Comparison], tolerance: Tolerance) -> Iterator[tuple[Ruling, list[int]]]:
    """On the signed and the absolute mean of each pool, with the indexes of its members, the worst first."""
    everything, all_owners = _joined(comparisons), _owners([len(each.track) for each in comparisons])
    for name, mask in _pools(comparisons, everything, all_owners, tolerance):
        pool, owners = everything.only(mask), all_owners[mask]
        fitted, members = tolerance.fitted(pool.healthy_sizes), np.flatnonzero(np.bincount(owners))
        worst_first = members[np.argsort(-np.bincount(owners, pool.sizes)[members], kind="stable")].tolist()
        bias = _rule_on_bias(pool.signed[pool.fresh], owners[pool.fresh], fitted)
        for ruling in filter(None, [bias, rule_on_mean(pool.sizes, fitted, int(pool.fresh.sum()))]):
            yield replace(ruling, observed=ruling.observed + name), worst_first


Ruled = tuple[dict[int, Ruling], list[tuple[Ruling, list[int]]]]


def rule_on(comparisons: Sequence[Comparison], tolerance: Tolerance) -> Ruled:
    return sequence_rulings(comparisons, tolerance), list(pooled_rulings(comparisons, tolerance))


def suspects_of(ruled: Ruled) -> list[list[int]]:
    """The indexes to look for a cause in. A pool comes first, since it shows the pattern of a small fault better than
    the few sequences that the fault tips over their limit."""
    rulings, pooled = ruled
    first_pool = islice((members for ruling, members in pooled if not ruling.holds), 1)
    return list(filter(None, [*first_pool, [index for index, ruling in rulings.items() if not ruling.holds]]))


def expect_close(
    subject: str,
    comparisons: Sequence[Comparison],
    tolerance: Tolerance,
    diagnose: Diagnosis = lambda failing: None,
    ruled: Ruled | None = None,
) -> bool:
    """Judges each token where that is fair, each sequence, and then the signed and absolute means of the pools."""
    rulings, pooled = ruled or rule_on(comparisons, tolerance)
    suspects = suspects_of((rulings, pooled))
    cause = next(filter(None, map(diagnose, suspects)), None)
    where = _where_they_part(comparisons, tolerance) if suspects else ""
    held = [ruling.record(subject, comparisons[index], cause, where) for index, ruling in rulings.items()]
    return all(held) and all(ruling.record(subject, comparisons[first], cause, where) for ruling, (first, *_) in pooled)


def _where_they_part(comparisons: Sequence[Comparison], tolerance: Tolerance) -> str:
    everything = _joined(comparisons)
    return str(parting(everything, tolerance.fitted(everything.healthy_sizes)) or "")


def _joined(comparisons: Sequence[Comparison]) -> Track:
    return Track.joined([each.track for each in comparisons])


def _owners(lengths: Sequence[int]) -> Integers:
    """For each token, the index of its sequence."""
    return np.repeat(np.arange(len(lengths)), np.array(lengths, np.int64))


def _pools(
    comparisons: Sequence[Comparison], everything: Track, owners: Integers, tolerance: Tolerance
) -> Iterator[tuple[str, Mask]]:
    """All of them, then each kind of request and each stretch of the context, so that the rest dilutes no fault."""
    if not len(everything):
        return
    yield "", np.ones(len(everything), bool)
    members: dict[str, list[int]] = defaultdict(list)
    for index, comparison in enumerate(comparisons):
        for kind in _kinds(comparison.source):
            members[kind].append(index)
    pools = {f" of {kind}": np.isin(owners, indexes) for kind, indexes in members.items()}
    positions = everything.positions
    for first, end in pairwise(_POSITION_BANDS):
        pools[f" from position {first} of the context"] = (positions >= first) & (positions < end)
    if positions.max() >= _LONG_SEQUENCE and (part := parting(everything, tolerance.fitted(everything.healthy_sizes))):
        late = positions >= part.first
        if np.count_nonzero(late) >= _FEWEST_IN_A_LATE_POOL:
            pools[f" from position {part.first} of the context on"] = late
    for name, mask in pools.items():
        if _FEWEST_IN_A_POOL <= np.count_nonzero(everything.fresh[mask]) < np.count_nonzero(everything.fresh):
            yield name, mask


def _kinds(source: Reply | Completion) -> Iterator[str]:
    params = source.request.params
    kinds = {
        source.request.route: True,
        "streamed requests" if source.request.streams else "requests that are not streamed": True,
        "your own lines": LINE_HEADER in source.exchange.headers,
        "seeded requests": "seed" in params,
        "requests with n above 1": params.get("n", 1) > 1,
        "filtered requests": params.get("top_k", 0) > 0 or params.get("top_p", 1) < 1 or params.get("min_p", 0) > 0,
        "greedy requests": params.get("temperature") == 0,
        "requests with long prompts": len(source.prompt_ids) > _LONG_PROMPT,
    }
    return filter(kinds.__getitem__, kinds)
