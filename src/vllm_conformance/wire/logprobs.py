"""Reads each route's logprobs, which fit their schema, a column at a time."""

import re
from collections.abc import Collection
from itertools import chain, compress, islice, repeat
from typing import Any

from vllm_conformance.wire.completion import Score
from vllm_conformance.wire.request import Route
from vllm_conformance.wire.table import Scores, Table

_PREFIX = "token_id:"
_ID_LABEL = re.compile(f"{_PREFIX}([0-9]{{1,12}})")
_ID_LABELS = re.compile(f"(?:{_PREFIX}[0-9]{{1,12}},)*+")

Entry = dict[str, Any]


def read_logprobs(route: Route, logprobs: dict[str, Any]) -> Table:
    if route == "completions":
        return _read_lists(*(logprobs.get(name) or [] for name in ("tokens", "token_logprobs", "top_logprobs")))
    entries = logprobs.get("content") or []
    listed = [entry.get("top_logprobs") or () for entry in entries]
    return Table.of(_read_entries(entries), _read_entries([*chain.from_iterable(listed)]), [*map(len, listed)])


def read_prompt_logprobs(items: list[dict[str, Entry] | None]) -> list[tuple[Score, ...] | None]:
    entries = [*chain.from_iterable(map(dict.values, filter(None, items)))]
    token_ids = map(int, chain.from_iterable(filter(None, items)))
    scores = map(Score, token_ids, _column(entries, "logprob"), _column(entries, "rank"))
    return [None if item is None else tuple(islice(scores, len(item))) for item in items]


def _read_lists(labels: list[str], logprobs: list[float | None], tops: list[dict[str, float] | None]) -> Table:
    scored = [logprob is not None for logprob in logprobs[: min(len(labels), len(tops))]]
    listed = [top or {} for top in compress(tops, scored)]
    values: list[Any] = [*compress(logprobs, scored)]
    return Table.of(
        Scores.of(_labelled_ids([*compress(labels, scored)]), values),
        Scores.of(_labelled_ids([*chain.from_iterable(listed)]), [*chain.from_iterable(map(dict.values, listed))]),
        [*map(len, listed)],
    )


def _read_entries(entries: list[Entry]) -> Scores:
    # A field that the dialect does not declare is not type-checked by its schema.
    labels, ranks = _column(entries, "token"), _column(entries, "rank")
    if (kinds := set(map(type, labels))) == {str}:
        token_ids = _labelled_ids(labels)
    else:
        token_ids = _column(entries, "token_id")
        if str in kinds:
            pairs = zip(labels, token_ids, strict=True)
            token_ids = [_labelled_id(label) if isinstance(label, str) else token_id for label, token_id in pairs]
    if (kinds := set(map(type, ranks))) != {int}:
        ranks = [rank if isinstance(rank, int) else None for rank in ranks] if kinds & {int, bool} else []
    return Scores.of(token_ids, _column(entries, "logprob"), ranks)


def _column(entries: list[Entry], name: str) -> list[Any]:
    return [*map(dict.get, entries, repeat(name))]


def _labelled_ids(labels: Collection[str]) -> list[int | None]:
    joined = ",".join(labels) + ","
    if _ID_LABELS.fullmatch(joined) and joined.count(",") == len(labels):
        return [*map(int, joined[len(_PREFIX) : -1].split(f",{_PREFIX}"))]
    return [*map(_labelled_id, labels)]


def _labelled_id(label: str) -> int | None:
    match = _ID_LABEL.fullmatch(label)
    return int(match[1]) if match else None
