"""Which findings of a live run are one fault. Logprobs that are one position late break nine clauses."""

import re
from collections.abc import Sequence

from vllm_conformance.results.report import Finding

_AGAINST_THE_REFERENCE = ("reference.sampled", "reference.alternatives", "reference.prompt", "rollout.reference")
"""Other weights give logprobs that agree with each other and with the tokens, so only these see them."""
_ON_THE_VALUES = (
    *_AGAINST_THE_REFERENCE,
    *("logprobs.rescoring", "logprobs.mode", "logprobs.alternative-order", "logprobs.alternative-mass"),
)
"""They show that the logprobs in a reply are wrong."""
_TRUSTING_THE_VALUES = (
    *("logprobs.greedy", "sampling.top-k", "sampling.top-p", "sampling.min-p", "sampling.logit-bias"),
    *("sampling.presence-penalty", "sampling.frequency-penalty", "sampling.repetition-penalty"),
    *("sampling.late-penalties", "sampling.distribution"),
)
"""They judge the sampler by a reply's logprobs, and so blame it when those are wrong."""
RELATED = (*_ON_THE_VALUES, *_TRUSTING_THE_VALUES)
_IN_THE_REPORTING = ("shifted", "offset", "logprobs-mode", "placeholder")
_MOST = 0.5


def is_the_same_fault(finding: Finding, others: Sequence[Finding]) -> bool:
    """`others` are one fault already, with its clearest finding first. In doubt a finding stays a fault of its own."""
    first = others[0]
    if finding.known_fault or first.known_fault:
        return False
    if finding.cause and first.cause:
        return finding.cause == first.cause
    if any(_is_the_same_symptom(finding, each) for each in others):
        return True
    followers = _AGAINST_THE_REFERENCE if first.cause == "other-weights" else RELATED
    if first.clause not in _ON_THE_VALUES or finding.clause not in followers:
        return False
    # The reference scores a sample, so a fault in most of that is also in the replies that it left out.
    everywhere = first.cause in _IN_THE_REPORTING and len(first.seen_in) > _MOST * first.judged
    return _mostly_among(finding, others) or (everywhere and finding.clause in _TRUSTING_THE_VALUES)


def clearest_first(finding: Finding) -> tuple[bool, bool, bool, int]:
    """The sampled tokens' logprobs are what a trainer uses, so they speak for the other logprobs."""
    name = finding.clause
    return not finding.cause, name != "reference.sampled", name not in _ON_THE_VALUES, -len(finding.seen_in)


def _is_the_same_symptom(one: Finding, other: Finding) -> bool:
    """Each scenario has replies of its own, so one error in four of them shares only its words."""
    words, others = (re.sub(r"[\W\d]+", "", each.observed) for each in (one, other))
    return one.subject == other.subject and (words == others != "" or _mostly_among(one, [other]))


def _mostly_among(finding: Finding, others: Sequence[Finding]) -> bool:
    apart, most = set(finding.seen_in), _MOST * len(finding.seen_in)
    whole = len(apart)
    for each in others:  # This runs at every save, on lists of any length, so it ends as soon as it can.
        apart.difference_update(each.seen_in)
        if whole - len(apart) > most:
            return True
    return False
