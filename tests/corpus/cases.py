"""Files to audit, each with the causes that were planted in it. A case makes one from a reader of batches."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from corpus import edits
from corpus.batches import BATCHES

PROCESSED = "processed_logprobs"
_TOKENS_THAT_SHOW = 8
"""A rollout with fewer tokens at fault need not be listed: so few may be right by chance."""


@dataclass(frozen=True)
class File:
    lines: list[dict]
    planted: dict[str, set[str]] = field(default_factory=dict)
    """The ids of the rollouts at fault, by cause."""
    value: tuple[str, float | None] | None = None
    """What the finding should name: a setting and its value, a position, or a word."""
    mode: str | None = None
    """The stated logprobs mode."""
    models: tuple[str | None, ...] = (None,)
    sampling: dict | None = None
    faint: set[str] = field(default_factory=set)
    """Those at fault that have too few tokens to be sure of."""


class DoesNotApplyError(Exception):
    """The batch lacks what the case edits."""


HEALTHY, PLANTED = {}, {}


def _ids(lines):
    return {line["id"] for line in lines}


def _short(lines):
    return _ids(line for line in lines if len(line["token_ids"]) < _TOKENS_THAT_SHOW)


def _whole(lines):
    """Those of the greatest length."""
    longest = max(len(line["token_ids"]) for line in lines)
    return [line for line in lines if len(line["token_ids"]) == longest]


def _mode_of(batch):
    return PROCESSED if BATCHES[batch].processed else None


def _one(lines):
    return _whole(lines)[len(_whole(lines)) * 2 // 3 :][:1]


def _some(lines):
    return _whole(lines)[1::4]


def _routed(lines):
    if "routed_experts" not in lines[0]:
        raise DoesNotApplyError
    return lines


def _edited(lines, changes):
    """`changes` has an edit for some ids."""
    return [changes[line["id"]](line) if line["id"] in changes else line for line in lines]


def _healthy(name, batch, edit=dict, trainer=False, **more):
    HEALTHY[name] = lambda read: File(list(map(edit, read(batch, trainer))), mode=_mode_of(batch), **more)


def _plant(name, cause, batch, edit=dict, chosen=list, trainer=False, **more):
    """The chosen lines of the batch are at fault, once they are edited."""

    def build(read):
        lines = read(batch, trainer)
        if not (bad := chosen(lines)):
            raise DoesNotApplyError
        faint = set() if cause == "finish-reason" else _short(bad)
        file = File(_edited(lines, dict.fromkeys(_ids(bad), edit)), {cause: _ids(bad)}, mode=_mode_of(batch))
        return replace(file, faint=faint, **more)

    PLANTED[name] = build


def _mix(name, cause, good, bad, edit=dict, chosen=_some, **more):
    """Some lines of the batch `bad` stand among those of `good`."""

    def build(read):
        lines, strangers = read(good), list(map(edit, chosen(read(bad))))
        for nth, line in enumerate(strangers):
            lines[(2 * nth + 1) * len(lines) // (2 * len(strangers))] = line
        return File(lines, {cause: _ids(strangers)}, mode=_mode_of(good), **more)

    PLANTED[name] = build


def _case(name, kind=PLANTED):
    return lambda build: kind.setdefault(name, build)


for _name, _batch in BATCHES.items():
    if not (_batch.fault or any(_batch.turns) or "seed" in _batch.params or "untempered" in _name):
        _healthy(_name, _name)
        if _batch.trainer_temperature:
            _healthy(f"{_name}-with-trainer", _name, trainer=True)
_BARE = edits.without("sampling_params", "finish_reason", "routed_experts")
_healthy("only-required-keys", "plain", lambda line: edits.without("id")(_BARE(line)))
_healthy("settings-as-an-option", "processed-filters", _BARE, sampling=BATCHES["filters"].params)
_healthy("with-other-checkpoints", "plain", models=(None, "step", "far"))
_healthy("with-a-near-checkpoint", "quiet", models=(None, "tiny-step"))
_healthy("later-checkpoint", "step", models=("step", None))


@_case("mixed-settings", HEALTHY)
def _(read):
    return File([line for batch in ("cool", "top-k", "greedy", "turns") for line in read(batch)[:8]])


_AT_ONE, _MODE, _FILTER, _WEIGHTS = edits.stating(temperature=1.0), "logprobs-mode", "hidden-filter", "other-weights"
_COOL, _TOP_K, _TOP_P = ("temperature", 0.7), ("top_k", 20), ("top_p", 0.9)

_plant("processed-stated-as-raw", _MODE, "processed-cool", mode=None, value=(PROCESSED, None))
_plant("raw-stated-as-processed", _MODE, "cool", mode=PROCESSED, value=("raw_logprobs", None))
_plant("filtered-stated-as-raw", _MODE, "processed-filters", mode=None, value=(PROCESSED, None))
_plant("cooler-processed", _MODE, "processed-cool", _AT_ONE, value=_COOL)
_plant("hotter-processed", _MODE, "processed-hot", _AT_ONE, value=("temperature", 1.2))
_plant("cooler-raw", _MODE, "cool", _AT_ONE, value=_COOL)
_plant("hotter-raw", _MODE, "plain", edits.stating(temperature=0.7), value=("temperature", 1.0))

_plant("top-k-processed", _FILTER, "processed-top-k", edits.stating(), value=_TOP_K)
_plant("top-p-processed", _FILTER, "processed-top-p", edits.stating(), value=_TOP_P)
_plant("min-p-processed", _FILTER, "processed-min-p", edits.stating(), value=("min_p", 0.05))
_plant("both-filters-processed", _FILTER, "processed-filters", edits.stating(), value=_TOP_K)
_plant("top-k-raw", _FILTER, "top-k", edits.stating(), value=_TOP_K)
_plant("top-p-raw", _FILTER, "top-p", edits.stating(), value=_TOP_P)
_plant("min-p-raw", _FILTER, "min-p", edits.stating(), value=("min_p", 0.05))
_plant("both-filters-raw", _FILTER, "filters", edits.stating())

_plant("ignored-top-k-processed", "ignored-filter", "processed-cool", edits.stating(top_k=5))
_plant("ignored-top-k-raw", "ignored-filter", "plain", edits.stating(top_k=5))
_plant("penalty-processed", "hidden-penalty", "processed-penalty", edits.stating(repetition_penalty=1.0))
_plant("loss-mask-lost", "placeholder", "turns", edits.without("loss_mask"), _some)
_plant("constant-offset", "offset", "plain", edits.lowered(0.5))

_plant("far-weights", _WEIGHTS, "far")
_plant("one-step-away", _WEIGHTS, "step")
_plant("three-steps-away", _WEIGHTS, "plain", models=("steps",))
_plant("far-weights-named", _WEIGHTS, "far", models=(None, "step", "far"), value=("/far", None))
_plant("one-step-away-named", _WEIGHTS, "step", models=(None, "far", "step"), value=("/step", None))
_plant("tiny-step-named", _WEIGHTS, "tiny-step", models=(None, "tiny-step"), value=("/tiny-step", None))
_mix("some-from-far-weights", _WEIGHTS, "plain", "far")
_mix("some-one-step-away", _WEIGHTS, "plain", "step")
_mix("some-one-step-away-named", _WEIGHTS, "plain", "step", models=(None, "step"), value=("/step", None))

_mix("first-half-far", _WEIGHTS, "plain", "far-then-own")
_mix("first-half-far-named", _WEIGHTS, "plain", "far-then-own", models=(None, "far"), value=("/far", None))
_mix("second-half-a-step-away", "late-positions", "plain", "own-then-step")
_mix("second-half-a-step-away-named", _WEIGHTS, "plain", "own-then-step", models=(None, "step"), value=("/step", None))


def _late(name, position):
    @_case(name)
    def _(read):
        lines = read(name)
        beyond = {line["id"]: len(line["prompt_token_ids"] + line["token_ids"]) - position for line in lines}
        bad = {each for each, tokens in beyond.items() if tokens > 0}
        faint = {each for each in bad if beyond[each] < 2 * _TOKENS_THAT_SHOW}
        return File(lines + read("plain")[:8], {"late-positions": bad}, ("position", position), faint=faint)


_late("positions-stop", 448)
_late("wrong-block", 384)

_plant("shifted-late", "shifted", "plain", edits.shifted(1), value=("late", None))
_plant("shifted-early", "shifted", "plain", edits.shifted(-1), value=("early", None))
_plant("some-shifted", "shifted", "processed-filters", edits.shifted(1), _some, value=("late", None))
_plant("shifted-in-turns", "shifted", "turns", edits.shifted(-1), _some, value=("early", None))


def _swap(name, cause, batch, taking, needs=list):
    @_case(name)
    def _(read):
        first, *_, second = _whole(lines := needs(read(batch)))[1:-1]
        changes = {first["id"]: taking(second), second["id"]: taking(first)}
        return File(_edited(lines, changes), {cause: set(changes)})


_swap("two-swapped", "shifted", "plain", edits.with_logprobs_of)
_swap("two-swapped-among-200", "shifted", "many", edits.with_logprobs_of)


def _ending(reason):
    return lambda lines: [line for line in lines if line["finish_reason"] == reason and len(line["token_ids"]) > 1]


_plant("cut-off-called-stop", "finish-reason", "plain", edits.finishing("stop"), _ending("length"))
_plant("eos-called-length", "finish-reason", "endings", edits.finishing("length"), _ending("stop"))
_plant(
    "eos-dropped",
    "finish-reason",
    "endings",
    lambda line: edits.without("routed_experts")(edits.without_its_last_token(line)),
    _ending("stop"),
)


def _groups(lines):
    groups = defaultdict(list)
    for line in lines:
        groups[tuple(line["prompt_token_ids"])].append(line)
    return list(groups.values())


def _repeating(name, build):
    """Noise makes a member part from the others sooner or later. One that has no twin need not be listed."""

    @_case(name)
    def _(read):
        lines, bad = build(read)
        lines = list(map(edits.stating(seed=None), lines))  # A seed that is stated explains the repeats.
        copies = Counter(tuple(line["token_ids"][: 2 * _TOKENS_THAT_SHOW]) for line in bad)
        alone = _ids(line for line in bad if copies[tuple(line["token_ids"][: 2 * _TOKENS_THAT_SHOW])] == 1)
        return File(lines, {"repeated-sample": _ids(bad)}, faint=alone | _short(bad))


def _one_seed(read):
    bad = _groups(read("one-seed"))[0]
    return read("groups") + bad, bad


def _copied(read):
    first, *_ = group = _groups(lines := read("groups"))[-1]
    bad = list(map(edits.copy_of(first), group))
    return [line for line in lines if line not in group] + bad, bad


_repeating("one-seed-for-a-group", _one_seed)
_repeating("one-seed-for-all-groups", lambda read: (read("one-seed"),) * 2)
_repeating("one-sample-copied", _copied)

_plant("routing-one-row-late", "routing", "plain", edits.rolled_routing(0), _routed)
_plant("some-routing-one-row-late", "routing", "turns", edits.rolled_routing(0), lambda lines: _some(_routed(lines)))
_plant("routing-one-layer-off", "routing", "plain", edits.rolled_routing(1), _routed)
_swap("routing-swapped", "routing", "plain", edits.with_routing_of, _routed)

_TRAINER_LATE = edits.shifted(1, "trainer_logprobs")
_plant("trainer-shifted", "trainer", "plain", _TRAINER_LATE, trainer=True)
_plant("trainer-shifted-in-some", "trainer", "turns", _TRAINER_LATE, _some, trainer=True)
_plant("trainer-without-temperature", "trainer", "processed-cool-untempered-trainer", trainer=True)
_plant("trainer-one-step-behind", "trainer", "step", trainer=True, models=("step",))
_plant("engine-one-step-away-trainer-right", _WEIGHTS, "step", trainer=True, value=("engine", None))
_plant("engine-shifted-trainer-right", "shifted", "plain", edits.shifted(1), trainer=True, value=("engine", None))

_plant("one-shifted-among-200", "shifted", "many", edits.shifted(1), _one)
_plant("one-finish-reason-among-200", "finish-reason", "many", edits.finishing("stop"), _one)
_plant("one-routing-among-200", "routing", "many", edits.rolled_routing(0), lambda lines: _one(_routed(lines)))
_mix("one-from-far-weights-among-200", _WEIGHTS, "many", "far", chosen=_one)
_mix("one-a-step-away-among-200", _WEIGHTS, "many", "step", chosen=_one)
_mix("one-cooler-among-200", _MODE, "many", "processed-cool", _AT_ONE, _one, value=_COOL)
_mix("one-top-k-among-200", _FILTER, "many", "processed-top-k", edits.stating(), _one, value=_TOP_K)


@_case("three-causes-at-once")
def _(read):
    lines, far = read("plain"), _one(read("far"))
    first, second, *_ = _whole(lines)
    lines = _edited(lines, {first["id"]: edits.shifted(-1), second["id"]: edits.finishing("stop")})
    return File(lines + far, {"shifted": {first["id"]}, "finish-reason": {second["id"]}, _WEIGHTS: _ids(far)})


@_case("example")
def _(read):
    """With SmolLM2, this is `examples/rollouts.jsonl`. One engine of four has a `top_k` that nobody asked for."""
    good, bad = read("processed-stories", True), list(map(edits.stating(), read("processed-stories-top-k", True)))
    lines = [*good[:8], *bad[:4], *good[8:20], *bad[4:], *good[20:]]
    named = [line | {"id": f"prompt{nth // 4}-{nth % 4}"} for nth, line in enumerate(lines)]
    return File(
        named, {_FILTER: _ids(new for new, old in zip(named, lines, strict=True) if old in bad)}, _TOP_K, PROCESSED
    )


CASES = HEALTHY | PLANTED
