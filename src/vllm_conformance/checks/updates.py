"""Gives a server other weights, and puts back those that it began with, whatever happens in between."""

from collections.abc import Callable, Iterator

from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.likeness import (
    Difference,
    Pairs,
    are_identical,
    difference,
    expect_scores,
    greedy_pairs,
    has_scores,
    telling_requests,
)
from vllm_conformance.contract.expect import expect, not_applicable
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.control import Way
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

FEATURE_OF: dict[Way, Feature] = {"transfer": "weight_transfer", "reload": "weight_reload"}
SCORES_AFTER: dict[Way, str] = {
    "reload": "scores of a text after a weight reload",
    "transfer": "scores of a text after a weight transfer",
}
"""The subject of a finding that the answers are not those of the checkpoint that was due."""

_MAYBE_NEWER = (
    "with the files of --model it answers otherwise than at the start. Either it had other weights in memory, which "
    "are now lost, or an update spoils them; a server that the run starts (--vllm) tells which"
)


def usable_way(server: Server, target: Target) -> Way | None:
    """For a clause that is about something else than the way."""
    harm = target.updating.reload_harm
    offered = [way for way, feature in FEATURE_OF.items() if target.has(feature) and not (way == "reload" and harm)]
    if not offered:
        not_applicable(f"{harm or target.absent['weight_reload']}; and {target.absent['weight_transfer']}")
    return next((way for way in offered if way not in server.custody.broken), None)


class Updater:
    """For one case."""

    def __init__(self, server: Server, target: Target) -> None:
        self.policy = Policy()
        self.ways: list[Way] = []
        """One for each update so far."""
        self._server, self._target, self._custody = server, target, server.custody
        self._blamed: set[Way] = set()
        self._refusal: tuple[Reply, str] | None = None
        self._transfer_is_open = False

    def take_custody(self) -> bool:
        """Remembers what the server is like before the run's first update. It returns whether updates may go on."""
        server, custody = self._server, self._custody
        server.before_sending()
        if obstacle := custody.unreadable or (custody.given_up and "the original weights could not be put back"):
            not_applicable(obstacle)
            return False
        if not custody.first_answers:
            if not expect_scores(answers := server.send(self._telling())):
                return False
            custody.first_answers = answers
            if self._target.has("weight_versions"):
                custody.version = server.send_alone(control.WEIGHT_INFO).document.get("weight_version")
            custody.checksums = self._checksums()
        return True

    def endanger(self, way: Way) -> None:
        """Before a call that may change the weights, since it may act and its reply be lost."""
        self._custody.astray = "the run ended before they could be put back"
        self.ways.append(way)

    def push(self, name: str, way: Way, version: str | None) -> list[Reply]:
        """The last reply is a refusal, if there was one. That is judged when the weights are put back."""
        folder = self._target.checkpoints[name].folder if name else self._target.updating.home
        replies = self.attempt(way, folder, version)
        if replies[-1].exchange.status == 200:
            self.policy = Policy(name)
        else:
            self._refusal = (replies[-1], folder)
        return replies

    def attempt(self, way: Way, folder: str, version: str | None = None) -> list[Reply]:
        self.endanger(way)
        return self._load(way, folder, version, self._server.send_risky)

    def _load(self, way: Way, folder: str, version: str | None, send: Callable[[Request], Reply]) -> list[Reply]:
        replies = []
        first = [control.INIT_TRANSFER] if way == "transfer" and self.ways.count(way) <= 1 else []
        for call in (*first, *control.update(way, folder, version)):
            self._transfer_is_open |= call == control.START_TRANSFER
            replies.append(send(call))
            if replies[-1].exchange.status != 200:
                break
        else:
            self._custody.loaded.add(folder)
        self._transfer_is_open = False
        return replies

    def blame(self, way: Way) -> None:
        self._blamed.add(way)
        self._custody.broken.add(way)

    def expect_changed(self, pairs: Pairs, old: Policy, new: Policy, way: Way) -> bool:
        """Whether the answers tell the two apart. A user's checkpoints may be too close for that, without fault."""
        if (found := difference(pairs, self._target)) is None:
            return False
        origins = [self._target.checkpoints[each.weights] for each in (old, new) if each.weights]
        if found.is_noise and all(each.seed is None for each in origins) and not are_identical(pairs):
            not_applicable(f"{old} and {new} differ by no more than the server's noise; add --weights auto")
            return False
        if found.is_noise:
            self.blame(way)
        return expect(found.later, found.earlier, where=f"after a {way} from {old} to {new}").that(
            f"effect of a weight {way}", not found.is_noise, expected=f"answers of {new}", observed=f"those of {old}"
        )

    def expect_as_before(self, found: Difference, due: Policy, way: Way, observed: str = "other answers") -> bool:
        if not found.is_noise:
            self.blame(way)
            if due == Policy() and not self._target.updating.vouched_for:
                raise ConformanceError(f"The server cannot be judged: {_MAYBE_NEWER}.")
        where = f"after a {way} back to {due}"
        return found.expect_noise(SCORES_AFTER[way], f"the earlier answers of {due}", observed, where)

    def put_back(self) -> None:
        """It goes on after Ctrl-C. The server ends resumed and awake, with an empty cache."""
        server, custody = self._server, self._custody
        if not self.ways or (server.is_ours and server.connection.called_off):
            return
        custody.astray, worked = "it died" if server.killed else self._restore(), set(self.ways) - self._blamed
        custody.given_up = custody.astray is not None
        if self._refusal:
            reply, folder = self._refusal
            if not server.is_ours and folder not in custody.loaded and self.ways[-1] in worked:
                custody.unreadable = f"the server cannot load {folder}"
                raise ConformanceError(
                    f"The server cannot load {folder} ({reply.answer}). It must be able to read that folder, under "
                    "that path. For --weights auto, set TMPDIR to a folder that both sides see."
                )
            self.blame(self.ways[-1])
            expect(reply).equal("answer to an update", observed=reply.answer, expected="HTTP 200")

    def _restore(self) -> str | None:
        """Why it failed, if it did."""
        self.policy, failure = Policy(), ""
        self._send(control.wake_up("weights")) if self._is_asleep() else None
        if self._transfer_is_open:
            self._send(control.FINISH_TRANSFER)
        for way, folders in self._ways_back():
            # A server that is half loaded dies of the next request, so it stays paused until a load has succeeded.
            self._send(control.PAUSE)
            if (reply := self._load_any(way, folders)).exchange.status != 200:
                failure = f"a {way} of them got {reply.answer}"
                if not (self._refusal or self._blamed or self._server.connection.called_off):
                    self._refusal = (reply, folders[0])
                self._blamed.add(way)
                continue
            self._release()
            if not (failure := self._mismatch(way) or ""):
                return self._inexact()
        self._release()
        return failure

    def _ways_back(self) -> Iterator[tuple[Way, list[str]]]:
        """A reload comes first if there was one, since the server keeps its path for the next reload without one."""
        target = self._target
        reload: tuple[Way, list[str]] = ("reload", [*dict.fromkeys([target.updating.home, target.served_root or ""])])
        if "reload" in self.ways:
            yield reload
        if target.has("weight_transfer"):
            yield "transfer", [target.updating.home]
        if "reload" not in self.ways and target.has("weight_reload") and not target.updating.reload_harm:
            yield reload

    def _load_any(self, way: Way, folders: list[str]) -> Reply:
        # After a refusal, vLLM takes each further worker's old error for its answer to a later call.
        for folder in (each for each in folders if each for _ in range(self._target.updating.workers)):
            if (reply := self._load(way, folder, self._custody.version, self._send)[-1]).exchange.status == 200:
                break
        return reply

    def _is_asleep(self) -> bool:
        return self._send(control.IS_SLEEPING).document.get("is_sleeping") is True

    def _release(self) -> None:
        self._send(control.WAKE_UP)
        self._send(control.RESUME)

    def _mismatch(self, way: Way) -> str | None:
        server, target = self._server, self._target
        answers = list(map(self._send, self._telling())) if server.connection.called_off else self._ask()
        judged = way not in self._blamed and not server.connection.called_off and target.updating.vouched_for
        if unscored := next((each for each in answers if not has_scores(each)), None):
            if judged and not expect_scores([unscored]):
                self.blame(way)
            return f"after a {way} of them, a request got {unscored.answer} without logprobs"
        found = difference(greedy_pairs(self._custody.first_answers, answers), target)
        if found is None or found.is_noise:
            return None
        if judged:
            self.expect_as_before(found, Policy(), way)
        if not target.updating.vouched_for:
            return _MAYBE_NEWER
        return f"after a {way} of them, it answers otherwise than at the start ({found.words})"

    def _ask(self) -> list[Reply]:
        """The first goes alone, in case it finds the server dead."""
        first, *others = self._telling()
        reply = self._send(first)
        return [reply, *self._server.send(others)] if has_scores(reply) else [reply]

    def _inexact(self) -> str | None:
        """One training step can move the logprobs by less than any tolerance."""
        if (before := self._custody.checksums) and (now := self._checksums()) and now != before:
            changed = sorted(name for name in before if now.get(name) != before[name])
            return (
                f"its answers are close, but {len(changed)} of {len(before)} tensors have other checksums than at "
                "the start. It may have had newer weights in memory than those of --model, which are now lost"
            )
        return None

    def _checksums(self) -> dict[str, str] | None:
        found = None if self._server.is_ours else self._send(control.CHECKSUMS).document.get("checksums")
        return found if isinstance(found, dict) else None

    def _telling(self) -> list[Request]:
        return list(map(cold, telling_requests(self._target)))

    def _send(self, request: Request) -> Reply:
        return self._server.send_last(request, patient=True)
