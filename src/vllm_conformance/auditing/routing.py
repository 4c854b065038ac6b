"""`audit.routing`: whether the saved experts served these tokens, how they are misaligned, and what replay recovers."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm_conformance.auditing.inspection import Audited, Batch, Conclusion, Fault, Inspector
from vllm_conformance.checks.closeness import sequence_rulings
from vllm_conformance.checks.routing import dense_layers
from vllm_conformance.checks.track import Floats
from vllm_conformance.reference.realigning import LAST_ROWS
from vllm_conformance.reference.scored import Scored
from vllm_conformance.wire.routing import Routing, decode_routing

_CLEARLY_WORSE, _FEWEST_TOKENS = 1.5, 16
_SMALL_GAP, _HALFWAY = 0.6, 0.5
"""Weights that leave a mean gap this small still pick most of the same experts."""
_MOST_WAYS_TOLD = 3
_MOST_COMPARED_IN_A_SEARCH = 20_000_000
_FOREIGN = "the routing is that of another rollout"


@dataclass(frozen=True, slots=True)
class _Misrouted:
    nth: int
    how: str
    observed: str
    gaps: tuple[float, ...]
    """See `_gaps`."""
    is_clear: bool
    """Other weights or quantisation could not have done it."""
    in_doubt: bool
    """Its logprobs point to other weights."""
    rows: int
    saved: bytes


class SavedRouting(Inspector):
    """Where a rollout has `routed_experts`, they are the experts that the reference model's routers pick for its
    tokens, up to near-ties, and replaying them does not take the reference further from the engine's logprobs."""

    id = "audit.routing"
    effect = "the saved `routed_experts` are not the experts that served these tokens"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._misrouted: list[_Misrouted] = []
        self._owners = _Owners()
        self._checked = self._given = self._on_other_weights = self._still_off = 0
        self._gaps = np.zeros(4)

    def read(self, members: Sequence[Audited]) -> None:
        self._given += sum(each.rollout.routed_experts is not None for each in members)

    def see(self, batch: Batch) -> None:
        routed = [(each, each.engine) for each in batch.members if each.engine and each.engine.scores.router]
        sound = [(each, scored) for each, scored in routed if not (each.blame or scored.scores.realignment)]
        sound = [(each, scored) for each, scored in sound if each.is_compared]
        rulings = sequence_rulings([scored.of_tokens(replayed=True) for _, scored in sound], batch.replay_tolerance)
        off = {sound[index][0].nth: ruling.observed for index, ruling in rulings.items() if not ruling.holds}
        for member, scored in routed:
            self._note(member, scored, off.get(member.nth))

    def _note(self, member: Audited, scored: Scored, off_in_replay: str | None) -> None:
        routing = decode_routing(scored.job.routing)[: len(scored.job.tokens)]
        first_layer = np.delete(routing[-LAST_ROWS:], dense_layers(routing, self.target), axis=1)[:, 0]
        check, found, gaps = scored.scores.router, scored.scores.realignment, _gaps(scored)
        in_doubt = member.is_off_in_the_model
        self._checked += 1
        self._on_other_weights += in_doubt
        self._owners.add(member.nth, len(routing), _signature(found.own_last_rows if found else first_layer))
        # Whatever the weights, the experts that really served the tokens do not make the replay worse.
        replay_hurts = gaps[0] >= _FEWEST_TOKENS and gaps[2] > _CLEARLY_WORSE * gaps[1]
        weights_are_near = bool(member.blame and not in_doubt) or gaps[1] < _SMALL_GAP * gaps[0]
        if member.blame:  # Then the gaps do not say what replay recovers.
            gaps = np.zeros(4)
        self._gaps += np.nan_to_num(gaps)
        if check and found:
            how, observed = found.how or _where(scored), check.fault(routing.shape[2]) or ""
            is_clear = bool(found.how or replay_hurts or (weights_are_near and found.overlap < self._halfway_to_chance))
        elif off_in_replay and replay_hurts:
            how = "the experts are near-ties of the right ones, as from another pass over the same tokens"
            observed, is_clear = f"logprobs with {off_in_replay} in the replay", False
        else:
            self._still_off += bool(off_in_replay)
            return
        self._misrouted.append(
            _Misrouted(
                member.nth, how, observed, tuple(gaps), is_clear, in_doubt, len(routing), _signature(first_layer)
            )
        )

    @property
    def _halfway_to_chance(self) -> float:
        assert self.target.model and self.target.model.experts
        experts = self.target.model.experts
        return float(1 - _HALFWAY * (1 - experts["per_token"] / experts["count"]))

    def conclude(self) -> Conclusion:
        owners = dict(
            self._owners.find([each for each in self._misrouted if np.isnan(each.gaps[3]) or not each.gaps[0]])
        )
        found = [replace(each, how=_FOREIGN, is_clear=True) if each.nth in owners else each for each in self._misrouted]
        # Other weights pick other experts, also in a rollout that is too short for its logprobs to show them.
        unclear = [each.in_doubt for each in found if not each.is_clear]
        lenient = bool(self.target.precision.bits) or 2 * sum(unclear) > len(unclear)
        at_fault = [each for each in found if each.is_clear or not (each.in_doubt or lenient)]
        notes = []
        if excused := len(found) - len(at_fault):
            notes.append(
                f"{excused:,} of the rollouts have other experts than the reference, as other weights or "
                "quantisation would give. Their routing shows no misalignment, and was not judged further."
            )
        if self._still_off and not self._on_other_weights:
            notes.append(
                f"In {self._still_off:,} of the rollouts the experts are right, but replaying them leaves "
                "a larger gap than a dense model would have."
            )
        reason = self.target.absent.get("routing_replay", "no rollout's routed_experts could be replayed")
        return Conclusion(
            self._checked - excused,
            [self._fault(at_fault, owners)] if at_fault else [],
            str(reason)  # Routing for a model without experts is an open question.
            if self._given
            else self.target.absent.get("routed_experts", "the rollouts do not have routed_experts"),
            notes,
            {"routing": self._figures(at_fault, owners)} if self._checked else {},
        )

    def _fault(self, members: Sequence[_Misrouted], owners: dict[int, int]) -> Fault:
        ways = defaultdict(list)
        for each in members:
            ways[each.how].append(each)
        commonest = sorted(ways.values(), key=len, reverse=True)
        told = [
            f"in {len(each):,}, " * (len(ways) > 1) + self._story(each, owners) for each in commonest[:_MOST_WAYS_TOLD]
        ]
        if rest := sum(map(len, commonest[_MOST_WAYS_TOLD:])):
            told.append(f"{rest:,} are wrong in other ways")
        story, nths = f"routed_experts is wrong: {'; '.join(told)}", [each.nth for way in commonest for each in way]
        return Fault("saved routing", "routing", story, "the router's picks", commonest[0][0].observed, nths)

    def _story(self, alike: Sequence[_Misrouted], owners: dict[int, int]) -> str:
        story, first, gaps = alike[0].how, alike[0].nth, _means(alike)
        if first in owners:
            story += f", as {self.labels[first]} has that of {self.labels[owners[first]]}"
        if gaps:
            parts = [
                f"{gaps['own_routing']:.2g} with the reference's own routing",
                f"{gaps['replayed']:.2g} with this replayed",
            ]
            parts += [f"{gaps['realigned']:.2g} with it put right and replayed"] if "realigned" in gaps else []
            story += f" (the mean gap is {', '.join(parts[:-1])} and {parts[-1]})"
        return story

    def _figures(self, at_fault: Sequence[_Misrouted], owners: dict[int, int]) -> dict[str, Any]:
        tokens, own, replayed, _ = self._gaps.tolist()
        return {
            "rollouts": self._checked,
            "tokens": int(tokens),
            "gap": {"own_routing": round(own / tokens, 5), "replayed": round(replayed / tokens, 5)} if tokens else {},
            "gap_at_fault": _means(at_fault),
            "misaligned": [
                {"rollout": self.labels[each.nth], "how": each.how}
                | ({"belongs_to": self.labels[owners[each.nth]]} if each.nth in owners else {})
                for each in sorted(at_fault, key=lambda each: each.nth)
            ],
        }


def _gaps(scored: Scored) -> Floats:
    """The tokens, and the sums of their gaps: with the reference's own routing, the saved one, and that put right."""
    found = scored.scores.realignment
    ways = scored.scores.values, scored.scores.replayed, found and found.values
    sizes = [np.abs(scored.minus(scored.job.served, values or None).flat) for values in ways]
    return np.array([len(sizes[0]), *(each.sum() if len(each) else np.nan for each in sizes)])


def _means(members: Sequence[_Misrouted]) -> dict[str, float]:
    """Only those that are known for all."""
    tokens, *sums = np.array([each.gaps for each in members if each.gaps[0]]).reshape(-1, 4).sum(0).tolist()
    named = zip(("own_routing", "replayed", "realigned"), sums, strict=True)
    return {name: round(total / tokens, 5) for name, total in named if tokens and not np.isnan(total)}


def _where(scored: Scored) -> str:
    """For routing that no realignment puts right."""
    assert scored.scores.router
    check, prompt = scored.scores.router, scored.job.first_row + 1
    by_layer, by_row = np.array(check.unfair_by_layer), np.array(check.unfair_by_row)
    # A wrong expert disturbs later layers and rows a little, so this looks for where most of the wrong ones are.
    if len(by_layer) > 1 and by_layer.max() > 0.75 * by_layer.sum() and by_layer.max() > len(by_row) / 4:
        return f"the experts of layer {check.layers[by_layer.argmax()]} are not the router's picks"
    if np.count_nonzero(by_row) < len(by_row) / 10:
        return "the experts in a few rows are not the router's picks"
    if prompt > 1 and not by_row[: prompt - 1].any():
        return "the prompt's rows are right, but the output's are not the router's picks"
    return "the experts are not the router's picks, and no shift of the rows or order of the layers explains it"


def _signature(rows: Routing) -> bytes:
    """Of one layer's last rows: for each, its experts as bits."""
    bits = np.bitwise_or.reduce(np.uint64(1) << (rows % 64).astype(np.uint64), axis=1)
    return np.resize(bits, LAST_ROWS).tobytes()


class _Owners:
    """Finds the rollout that some routing really belongs to. It has as many rows, or the shape would be wrong."""

    _LEAST_ALIKE = 0.7

    def __init__(self) -> None:
        self._nths: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._signatures: dict[int, bytearray] = defaultdict(bytearray)

    def add(self, nth: int, rows: int, right: bytes) -> None:
        self._nths[rows].append(nth)
        self._signatures[rows] += right

    def find(self, suspects: Sequence[_Misrouted]) -> Iterator[tuple[int, int]]:
        work = 0
        for suspect in suspects:
            nths = np.frombuffer(self._nths[suspect.rows], np.int64)
            if (work := work + len(nths)) > _MOST_COMPARED_IN_A_SEARCH:
                return
            right = np.frombuffer(self._signatures[suspect.rows], np.uint64).reshape(-1, LAST_ROWS)
            alike = (right == np.frombuffer(suspect.saved, np.uint64)).mean(1)
            if alike.max() >= self._LEAST_ALIKE and alike[nths == suspect.nth].max() < 1 - _HALFWAY:
                yield suspect.nth, int(nths[alike.argmax()])
