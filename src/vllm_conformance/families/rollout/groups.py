"""Whether the members of a group are independent draws, and whether seeded ones repeat.

Members that share their noise only after their tokens have parted are left to the `sampling.` clauses.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from vllm_conformance.checks.track import Floats
from vllm_conformance.contract.clause import Case
from vllm_conformance.contract.expect import expect
from vllm_conformance.contract.target import Target
from vllm_conformance.families.rollout.rescoring import whole_outputs
from vllm_conformance.wire.completion import Completion
from vllm_conformance.wire.server import Server

NEVER_BY_CHANCE = math.log(1e9)
_STAKE = 0.5
_OPEN_CHOICE = math.log(0.5)
_MOST_NET_CHANGES = 12
"""If noise changes one open draw in four, changes outnumber repeats by more than this once in a million."""
_BAND = 8
_SUBJECT, _INDEPENDENT = "members of a group", "independent draws"


def in_groups(case: Case) -> list[Case]:
    return [list(group) for _, group in groupby(case, lambda request: (request.route, request.prompt))]


def members_of(server: Server, target: Target, group: Case) -> list[Completion]:
    members = []
    for reply in server.send(group):
        due = list(range(reply.request.params.get("n", 1)))
        if reply.readable and sorted(reply.indexes) != due:
            expect(reply).equal("choice indexes", observed=sorted(reply.indexes), expected=due)
        members += sorted(whole_outputs([reply], target), key=lambda each: each.index)
    return members


def log_chances(output: Completion, target: Target) -> Floats:
    """Of each token of an output with neutral settings. From logits it is an upper bound."""
    table = output.table
    if not target.mode.logits:
        return np.minimum(table.own.logprobs, 0.0)
    listed = np.logaddexp.reduce(np.nan_to_num(table.alternatives.logprobs, nan=-np.inf), axis=1)
    chances: Floats = np.minimum(table.own.logprobs - listed, 0.0)
    return chances


def expect_independent(members: Sequence[Completion], target: Target) -> bool:
    """As long as a member has the same tokens as earlier ones, their logprobs give the chance that its next token is
    the same too. The group fails if one member, or all together, repeat more than a chance of 1e-9 allows."""
    taken: dict[tuple[int, ...], dict[int, tuple[float, Completion]]] = defaultdict(dict)
    winnings, retraced = 0.0, 0
    for nth, member in enumerate(members):
        luck, shared, model, chances = 0.0, 0, member, np.exp(log_chances(member, target))
        for index, token_id in enumerate(member.token_ids):
            if earlier := taken[tuple(member.token_ids[:index])]:
                chance = min(max(sum(each for each, _ in earlier.values()), 1e-30), 1.0)
                winnings += math.log(1 - _STAKE + _STAKE * (token_id in earlier) / chance)
                if token_id in earlier:
                    luck, shared, model = luck - math.log(chance), index + 1, earlier[token_id][1]
            earlier.setdefault(token_id, (float(chances[index]), member))
        retraced += shared
        observed = f"member {nth} repeats {shared} tokens of an earlier one, a chance of {math.exp(-luck):.0e}"
        if luck > NEVER_BY_CHANCE:
            return expect(member, model).that(_SUBJECT, False, expected=_INDEPENDENT, observed=observed)
    observed = f"{len(members)} members repeat {retraced} first tokens of earlier ones, far more than is likely"
    holds = winnings <= NEVER_BY_CHANCE
    return bool(members) and expect(members[-1]).that(_SUBJECT, holds, expected=_INDEPENDENT, observed=observed)


def expect_repeated(first: Sequence[Completion], again: Sequence[Completion], target: Target) -> None:
    """Noise tips a few draws, after which two outputs are not comparable. An ignored seed changes most."""
    if len(first) != len(again) or not first:
        return
    net = [_net_changes(one, other, target) for one, other in zip(first, again, strict=True)]
    start = max(range(0, len(net), _BAND), key=lambda each: sum(net[each:]))
    worst = max(range(start, len(net)), key=net.__getitem__)
    observed = f"{sum(each > 0 for each in net[start:])} of the members from {start} to {len(net) - 1} change at once"
    expect(again[worst], first[worst]).that(
        "seeded group, sent again", sum(net[start:]) <= _MOST_NET_CHANGES, expected="the same tokens", observed=observed
    )


def _net_changes(first: Completion, again: Completion, target: Target) -> int:
    """Up to the first change, among the draws that could well have gone another way."""
    net = 0
    for one, other, chance in zip(first.token_ids, again.token_ids, log_chances(first, target), strict=False):
        if chance < _OPEN_CHOICE:
            net += 1 if one != other else -1
        if one != other:
            break
    return net
