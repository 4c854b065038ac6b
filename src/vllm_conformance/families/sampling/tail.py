"""Whether unfiltered draws reach as far into the tail as the reference says that they should.

A reply does not show the probability beyond its 20 alternatives, so only the reference can find a hidden or capped
`top_k` above that. The draws beyond each of `CUTS` are counted, and a finding names the cut that fits best. A cut for
which the run has too few draws is not judged.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from vllm_conformance.contract.expect import LikelyCause, expect
from vllm_conformance.families.sampling.doubts import Doubt
from vllm_conformance.reference.draws import CUTS, Cut, Draws

FALSE_ALARM_RATE = 1e-4
"""For a whole run. Half is for all draws together, and the smaller pools share the rest."""

_TRUST = 0.9
"""The server's chance of a draw beyond a cut is at least this share of the reference's, rounding and noise included."""
_EVERYTHING = "all requests"


def expect_the_whole_tail(samples: Sequence[Draws]) -> None:
    pools = _pools(samples)
    for name, pool in pools.items():
        share = 0.5 if name == _EVERYTHING else 0.5 / len(pools)
        threshold = math.log(len(CUTS) / (share * FALSE_ALARM_RATE))
        doubts = {cut: weigh(pool, cut) for cut in CUTS}
        cut = max(doubts, key=lambda each: doubts[each].log_evidence)
        if (worst := doubts[cut]).log_evidence > threshold and worst.example:
            where = f"{worst.trials} draws pooled for {name}; no single request shows it"
            cause = LikelyCause("hidden-filter", f"a hidden {cut}, or a filter a little narrower")
            expect(worst.example, where=where, cause=cause).that(
                "draws from the tail", False, expected=f"about {worst.expected / _TRUST:.0f}", observed=worst.seen
            )
            return
        for doubt in doubts.values():
            if doubt.cleared and doubt.example:
                expect(doubt.example).at_most("draws from the tail", observed=doubt.log_evidence, limit=threshold)


def _pools(samples: Sequence[Draws]) -> dict[str, list[Draws]]:
    """Draws of a sound sampler would hide those of a faulty one, so each kind of request is also pooled alone."""
    pools: dict[str, list[Draws]] = defaultdict(list)
    for sample in samples:
        source, params = sample.source, sample.source.params
        kind = "seeded requests" if "seed" in params else f"unseeded requests on {source.request.route}"
        kind += ", streamed" * source.request.streams
        names = [f"top_k {params['top_k']}"] if params["top_k"] > 0 else [_EVERYTHING, kind, source.exchange.sender]
        for name in names if source.exchange.purpose == "check" else ():
            pools[name].append(sample)
    return pools


def weigh(pool: Sequence[Draws], cut: Cut) -> Doubt:
    doubt = Doubt()
    for sample in pool:
        chances = sample.mass(cut)
        if (top_k := sample.source.params["top_k"]) > 0:
            if cut.name != "top_k":
                continue
            own_cut = max(each for each in CUTS if each.name == "top_k" and each.value <= top_k)
            chances = np.maximum(chances - sample.mass(own_cut), 0)
        doubt.never_each(sample.source, sample.beyond(cut), _TRUST * chances)
    return doubt
