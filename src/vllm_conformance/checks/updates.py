"""Gives a server other weights, and puts back those that it began with, whatever happens in between."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_conformance.checks.conditions import cold
from vllm_conformance.checks.likeness import (
    Difference,
    Pairs,
    are_identical,
    difference,
    expect_scores,
    greedy_pairs,
    has_scores,
    served_by,
    telling_requests,
)
from vllm_conformance.checks.survival import expect_alive
from vllm_conformance.contract.expect import expect, not_applicable, note
from vllm_conformance.contract.target import Feature, Target
from vllm_conformance.errors import ConformanceError
from vllm_conformance.wire import control
from vllm_conformance.wire.completion import Reply
from vllm_conformance.wire.control import Way
from vllm_conformance.wire.interrupts import postponing_interrupts
from vllm_conformance.wire.policy import Policy
from vllm_conformance.wire.request import Request
from vllm_conformance.wire.server import Server

FEATURE_OF: dict[Way, Feature] = {"transfer": "weight_transfer", "reload": "weight_reload"}
SCORES_AFTER: dict[Way, str] = {
    "reload": "scores of a text after a weight reload",
    "transfer": "scores of a text after a weight transfer",
}
"""The subject of a finding that the answers are not those of the checkpoint that was due."""

_UNLABELLED = "default"
_HOW_TO_GO_ON = "Save them, give that folder as --model, and add --weights auto"
_MAYBE_NEWER = (
    "it answers otherwise than at the start. Either it had other weights in memory than on disk, which are now lost, "
    "or an update spoils them; a server that the run starts (--vllm) tells which"
)


def safe_ways(target: Target) -> list[Way]:
    harm = target.updating.reload_harm
    return [way for way, feature in FEATURE_OF.items() if target.has(feature) and not (way == "reload" and harm)]


def usable_way(server: Server, target: Target) -> Way | None:
    """For a clause that is about something else than the way."""
    return next((way for way in safe_ways(target) if way not in server.custody.broken), None)


def why_no_way(target: Target) -> str:
    if ways := safe_ways(target):
        return f"it needs an update that works, and a weight {' or '.join(ways)} has a finding"
    return f"{target.updating.reload_harm or target.absent['weight_reload']}; and {target.absent['weight_transfer']}"


@contextmanager
def in_custody(server: Server, target: Target) -> Iterator["Updater | None"]:
    """For a clause whose case has no steps. `None` if the weights must be left alone."""
    updater = Updater(server, target)
    may_go_on = updater.take_custody()  # It may take minutes, so Ctrl-C must end it.
    with postponing_interrupts():
        try:
            yield updater if may_go_on else None
        finally:
            updater.put_back()


class Updater:
    """For one case."""

    def __init__(self, server: Server, target: Target) -> None:
        self.policy = Policy()
        self.ways: list[Way] = []
        """One for each update so far."""
        self.weights_asleep = False
        self._server, self._target, self._custody = server, target, server.custody
        self._blamed: set[Way] = set()
        self._refusal: tuple[Reply, Way, str] | None = None
        self._transfer_is_open = self._is_home = False

    def take_custody(self) -> bool:
        """Remembers what the server is like before the run's first update. It returns whether updates may go on."""
        server, custody = self._server, self._custody
        server.before_sending()
        if obstacle := custody.obstacle or (custody.given_up and "the original weights could not be put back"):
            not_applicable(obstacle)
            return False
        if not custody.first_answers:
            if not expect_scores(answers := server.send(self._telling())):
                return False
            if self._target.has("weight_versions"):
                custody.version = server.send_alone(control.WEIGHT_INFO).document.get("weight_version")
            custody.checksums = self._checksums()
            custody.vouched_for = server.is_ours or self._vouch(answers)
            custody.first_answers = answers
        return True

    def _vouch(self, answers: list[Reply]) -> bool:
        """It raises rather than roll back weights that a trainer has pushed."""
        custody, fits = self._custody, self._custody.fit_the_model(answers)
        home, started_on_it = self._target.updating.home, custody.started_on_the_model()
        labelled = custody.version not in (None, _UNLABELLED) and f"they have the label {custody.version!r}"
        if fits is False:
            sign = "its answers do not fit --model"
        elif labelled and fits is None:
            sign = f"{labelled}, and there is no reference to compare them with --model"
        elif labelled and started_on_it and not custody.checksums:
            sign = f"{labelled}, and without checksums (0.32) the loss of a few training steps would go unseen"
        elif not home and (started_on_it is False or (labelled and not started_on_it)):
            sign = "a reload without a path reads the folder that the server was started on, and not --model"
        else:
            if not fits:
                note("Without --model and the reference, nothing showed that the weights in memory were those on disk.")
            custody.in_place_from = "" if started_on_it else home
            return bool(fits and (home or started_on_it))
        custody.obstacle = "the server may have newer weights in memory than on disk"
        raise ConformanceError(
            f"The server's weights were left alone, since they may be newer than those on disk: {sign}. {_HOW_TO_GO_ON}"
        )

    def endanger(self, way: Way) -> None:
        """Before a call that may change the weights, since it may act and its reply be lost."""
        self._custody.astray, self._is_home = "the run ended before they could be put back", False
        self.ways.append(way)

    def push(self, name: str, way: Way, version: str | None = None) -> list[Reply]:
        """The last reply is a refusal, if there was one. That is judged when the weights are put back."""
        folder = self._target.checkpoints[name].folder if name else self._target.updating.home
        return self._push(name, way, folder, version)

    def reload_in_place(self) -> bool:
        """Without a path, unless that would read other weights than those of `--model`."""
        return self._push("", "reload", self._custody.in_place_from, None)[-1].exchange.status == 200

    def _push(self, name: str, way: Way, folder: str, version: str | None) -> list[Reply]:
        replies = self.attempt(way, folder, version)
        if replies[-1].exchange.status == 200:
            self.policy, self._is_home = Policy(name), not name
        else:
            self._refusal = (replies[-1], way, folder)
        return replies

    def attempt(self, way: Way, folder: str, version: str | None = None) -> list[Reply]:
        """An update whose outcome is the caller's to judge."""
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

    def expect_changed(self, pairs: Pairs, old: Policy, where: str = "") -> bool:
        """The answers must tell `old` from the latest update. If a user's checkpoints are too close for that, it is
        no check."""
        if (found := difference(pairs, self._target)) is None:
            return True
        new, way = self.policy, self.ways[-1]
        origins = [self._target.checkpoints[each.weights] for each in (old, new) if each.weights]
        if found.is_noise and all(each.seed is None for each in origins) and not are_identical(pairs):
            not_applicable(f"{old} and {new} differ by no more than the server's noise; add --weights auto")
            note(f"The server's answers do not tell {old} from {new}, so it may have missed that update unseen.")
            return True
        if found.is_noise:
            self.blame(way)
        return expect(found.later, found.earlier, where=f"after a {way} to {new}{where}", cause=served_by(old)).that(
            f"effect of a weight {way}",
            not found.is_noise,
            expected=f"answers of {new}",
            observed=f"answers that fit {old}",
        )

    def expect_as_before(self, found: Difference, way: Way, observed: str, fit: Policy | None = None) -> bool:
        """Answers that `fit` another checkpoint are wrong even if the server began with other weights than on disk."""
        if not found.is_noise and self.policy == Policy() and not (fit or self.can_judge_home(way)):
            self._blamed.add(way)
            raise ConformanceError(f"The server cannot be judged: after a {way} of the original weights {_MAYBE_NEWER}")
        due, where = f"the earlier answers of {self.policy}", f"after a {way} to {self.policy}"
        if not (held := found.expect_noise(SCORES_AFTER[way], due, observed, where, fit)):
            self.blame(way)
        return held

    def can_judge_home(self, way: Way) -> bool:
        """Whether other answers than at the start are a fault, and not a sign that it began with newer weights."""
        return self._custody.vouched_for or (way == "reload" and self._target.updating.reload_harm is not None)

    def put_back(self) -> None:
        """It goes on after Ctrl-C. The server ends resumed and awake, with an empty cache."""
        server, custody = self._server, self._custody
        if not self.ways or (server.is_ours and server.connection.called_off):
            return
        failure = "it died" if server.killed else self._restore()
        try:
            if self._refusal and not (server.killed or server.connection.called_off):
                self._judge_refusal(*self._refusal, restored=failure is None)
        finally:
            custody.astray, custody.given_up = failure, failure is not None

    def _judge_refusal(self, reply: Reply, way: Way, folder: str, restored: bool) -> None:
        server, custody = self._server, self._custody
        # A way is not to blame for refusing our copy of the model, if no way could read that.
        way_works = restored and (way not in self._blamed or self._target.updating.home not in custody.loaded)
        is_given = any(each.folder == folder and each.seed is None for each in self._target.checkpoints.values())
        if (is_given or not server.is_ours) and folder and folder not in custody.loaded and way_works:
            custody.obstacle = f"the server cannot load {folder}"
            advice = (
                "It must be able to read that folder under that path, and to start on it."
                if is_given
                else "It must be able to read that folder, under that path. For --weights auto, set TMPDIR to a folder "
                "that both sides see."
            )
            raise ConformanceError(f"The server cannot load {folder} ({reply.answer}). {advice}")
        self.blame(way)
        if restored or expect_alive(server, self._target, reply):
            expect(reply).equal("answer to an update", observed=reply.answer, expected="HTTP 200")

    def _restore(self) -> str | None:
        """Why it failed, if it did."""
        self.policy, failure = Policy(), ""
        self._send(control.PAUSE)
        if self.weights_asleep:  # On a server that is only paused, this would act as a resume.
            self._send(control.wake_up("weights"))
        if self._transfer_is_open:
            self._send(control.FINISH_TRANSFER)
        for nth, way in enumerate(self._ways_back()):
            # A server that is half loaded dies of the next request, so it stays paused until a load has succeeded.
            self._send(control.PAUSE)
            is_done = nth == 0 and self._is_home and way == self.ways[-1]
            if not is_done and (reply := self._load_home(way)).exchange.status != 200:
                failure = f"a {way} of them got {reply.answer}"
                if not (self._refusal or way in self._blamed):
                    self._refusal = (reply, way, self._target.updating.home)
                self._blamed.add(way)
                continue
            self._release()
            if not (failure := self._mismatch(way) or ""):
                return self._inexact()
        self._release()
        return failure

    def _ways_back(self) -> Iterator[Way]:
        """A reload comes first if there was one, since the server keeps its path for the next reload without one."""
        if "reload" in self.ways:
            yield "reload"
        if self._target.updating.home:
            yield from (way for way in safe_ways(self._target) if not (way == "reload" and way in self.ways))

    def _load_home(self, way: Way) -> Reply:
        """A server that cannot read our copy of the model may still read its own."""
        home, root = self._target.updating.home, self._target.served_root
        folders = [home, root] if way == "reload" and home and root and root != home else [home]
        # After a refusal, vLLM takes each further worker's old error for its answer to a later call.
        for folder in (each for each in folders for _ in range(self._target.updating.workers or 1)):
            if (reply := self._load(way, folder, None, self._send)[-1]).exchange.status == 200:
                break
        return reply

    def _release(self) -> None:
        if self._custody.version is not None:
            self._send(control.label(self._custody.version))
        self._send(control.WAKE_UP)
        self._send(control.RESUME)

    def _mismatch(self, way: Way) -> str | None:
        answers = self._ask()
        judged = way not in self._blamed and not self._server.connection.called_off and self.can_judge_home(way)
        if unscored := next((each for each in answers if not has_scores(each)), None):
            if judged and not expect_scores([unscored]):
                self.blame(way)
            return f"after a {way} of them, a request got {unscored.answer} without logprobs"
        found = difference(greedy_pairs(self._custody.first_answers, answers), self._target)
        if found is None or found.is_noise:
            return None
        if judged:
            self.expect_as_before(found, way, "other answers")
        if way in self._custody.broken:
            return f"after a {way} of them, it answers otherwise than at the start ({found.words})"
        return f"after a {way} from disk, {_MAYBE_NEWER}"

    def _ask(self) -> list[Reply]:
        """One at a time, which works after Ctrl-C too. It stops at a sign that the server is dead."""
        answers = []
        for request in self._telling():
            answers.append(self._send(request))
            if not has_scores(answers[-1]):
                break
        return answers

    def _inexact(self) -> str | None:
        """One training step can move the logprobs by less than any tolerance."""
        if not (before := self._custody.checksums) or (now := self._checksums()) in (None, before):
            return None
        changed = before.items() - (now or {}).items()
        return (
            f"its answers are close, but {len(changed)} of {len(before)} tensors have other checksums than at the "
            "start. It may have had newer weights in memory than on disk, which are now lost"
        )

    def _checksums(self) -> dict[str, str] | None:
        found = None if self._server.is_ours else self._send(control.CHECKSUMS).document.get("checksums")
        return {name: str(value) for name, value in found.items()} if isinstance(found, dict) else None

    def _telling(self) -> list[Request]:
        return list(map(cold, telling_requests(self._target)))

    def _send(self, request: Request) -> Reply:
        return self._server.send_regardless(request)
