"""Which findings of a live run are one fault. Logprobs that are one position late break nine clauses."""

from collections.abc import Sequence

from vllm_conformance.results.report import Finding

_JUDGED_BY_LOGPROBS = ("reference", "logprobs", "sampling", "isolation", "rollout")
_ON_OTHER_WEIGHTS = ("reference", "rollout")
"""Other weights give logprobs that agree with each other and with the tokens, so only these families see them."""
_IN_THE_REPORTING = ("shifted", "offset", "logprobs-mode", "placeholder")
_MOST = 0.5


def is_the_same_fault(finding: Finding, others: Sequence[Finding]) -> bool:
    """`others` are one fault already, with its clearest finding first. In doubt a finding stays a fault of its own."""
    first = others[0]
    if finding.known_fault or first.known_fault:
        return False
    if finding.cause and first.cause:
        return finding.cause == first.cause
    if any(each.subject == finding.subject and _mostly_among(finding, [each]) for each in others):
        return True
    families = _ON_OTHER_WEIGHTS if first.cause == "other-weights" else _JUDGED_BY_LOGPROBS
    if not all(each.clause.partition(".")[0] in families for each in (finding, first)):
        return False
    # The reference scores a sample, so a fault in most of that is also in the replies that it left out.
    everywhere = first.cause in _IN_THE_REPORTING and len(first.seen_in) > _MOST * first.judged
    return _mostly_among(finding, others) or (everywhere and finding.clause.startswith("sampling."))


def clearest_first(finding: Finding) -> tuple[bool, int]:
    return not finding.cause, -len(finding.seen_in)


def _mostly_among(finding: Finding, others: Sequence[Finding]) -> bool:
    apart, most = set(finding.seen_in), _MOST * len(finding.seen_in)
    whole = len(apart)
    for each in others:  # This runs at every save, on lists of any length, so it ends as soon as it can.
        apart.difference_update(each.seen_in)
        if whole - len(apart) > most:
            return True
    return False
