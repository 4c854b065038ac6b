"""What the run asks of the reference process, and what it gets back."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.contract.origin import Origin
from vllm_conformance.errors import ConformanceError
from vllm_conformance.reference.spectrum import Spectrum
from vllm_conformance.wire.request import NO_PENALTIES

REPLAYABLE = ("qwen3_moe", "granitemoe")
"""The model types whose routers can be forced."""

QUANTISED = {"8 bits": 0.04, "4 bits": 0.1}
"""The relative error in each linear module's output that stands for a quantised server's. Limits this wide still
catch shifted logprobs or an unrelated model, but not weights that have drifted."""

NEAR_TIE = 0.5
"""An expert is a fair pick if its router logit is this close to the k-th best, in standard deviations of its row."""
GROSS_SHORTFALL = 3 * NEAR_TIE
MOST_UNFAIR_SHARE = 0.05
"""A sequence fails if a layer or a row has more unfair picks than one plus this share, or one is grossly short."""

LADDERS = {
    "top_k": (5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000),
    "top_p": (0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999),
    "min_p": (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 1e-4, 1e-5),
}
"""The filters that drawn tokens are held against."""
DRAW_FIGURES = 4 + sum(map(len, LADDERS.values()))


@dataclass(frozen=True)
class Job:
    """Scores `ids[i]` as the token after `tokens[: first_row + i + 1]`. The first of each is the token that came."""

    tokens: list[int]
    first_row: int
    ids: Sequence[list[int]]
    served: Sequence[list[float]]
    """The server's scores for those ids."""
    logits: bool = False
    sampler: dict[str, Any] | None = None
    """The request's parameters, when the scores come after them; filters aside, which only rescale."""
    temperature: float = 1.0
    routing: str | None = None
    drawn: Sequence[tuple[int, int]] = ()
    """Places in the output, with the tokens drawn there, whose ranks are wanted."""
    weights: Origin | None = None
    """If they are not the model's own."""
    adapter: Origin | None = None
    is_rival: bool = False
    """It only shows whether the tokens fit other weights than were due, so rounding need not be measured."""
    places: NDArray[np.int64] | None = field(default=None, compare=False)
    """If not every token of the output is scored, as with a tool's: the place in the output of each of `ids`."""
    applies_filters: bool = False
    """The scores come after the `sampler`'s filters too. It is for tokens that have no alternatives beside them."""
    surveyed: Sequence[int] = ()
    """The indexes in `ids`, in order, whose `Spectrum` is wanted."""
    realigns: bool = False
    """If its routing is not the router's, a `Realignment` is wanted."""
    noise: float | None = None
    """The server's. If it is given, the reference chooses what to survey, among the jobs that disagree beyond it."""

    @property
    def is_filtered(self) -> bool:
        params = self.sampler
        return bool(
            params and params["temperature"] and (params["top_k"] > 0 or params["top_p"] < 1 or params["min_p"])
        )

    @property
    def compares_shares(self) -> bool:
        """Whether its scores lack the rescaling of a filter, so that only their differences say something."""
        return self.is_filtered and not (self.logits or self.applies_filters)

    @property
    def offsets(self) -> NDArray[np.int64]:
        """The place in the output of each of `ids`."""
        return np.arange(len(self.ids)) if self.places is None else self.places

    @property
    def is_penalised(self) -> bool:
        return any((self.sampler or {}).get(name, neutral) != neutral for name, neutral in NO_PENALTIES.items())

    @property
    def is_edited(self) -> bool:
        """Whether anything acts on the logits before the temperature."""
        edits = map((self.sampler or {}).get, ("allowed_token_ids", "logit_bias", "min_tokens"))
        return any(edits) or self.is_penalised

    def up_to(self, length: int) -> Self:
        """The part that a pass over so many tokens scores."""
        if len(self.tokens) <= length:
            return self
        reach = max(length - self.first_row, 0)
        rows = int(self.offsets.searchsorted(reach))
        return replace(
            self,
            tokens=self.tokens[:length],
            ids=self.ids[:rows],
            served=self.served[:rows],
            routing=self.routing if reach else None,
            drawn=[each for each in self.drawn if each[0] < reach],
            places=None if self.places is None else self.places[:rows],
            surveyed=[index for index in self.surveyed if index < rows],
        )


@dataclass(frozen=True)
class RouterCheck:
    """The server's experts against the reference router's, with the server's routing replayed in the layers before."""

    layers: list[int]
    overlap_by_layer: list[float]
    unfair_by_layer: list[int]
    unfair_by_row: list[int]
    worst: tuple[int, int, float]
    """The row, layer and shortfall of the least fair pick."""

    def fault(self, slots: int) -> str | None:
        """What shows that these are not the router's picks. `slots` is the number of experts per token."""
        rows, layers = len(self.unfair_by_row), len(self.layers)
        row, layer, shortfall = self.worst
        by_row, by_layer = max(self.unfair_by_row), max(self.unfair_by_layer)
        # One pick is let through in each, since rounding is at its worst where a model's activations are extreme.
        if by_layer > 1 + MOST_UNFAIR_SHARE * rows * slots:
            return f"{by_layer} of {rows * slots} wrong in layer {self.layers[self.unfair_by_layer.index(by_layer)]}"
        if by_row > 1 + MOST_UNFAIR_SHARE * layers * slots:
            return f"{by_row} of {layers * slots} wrong in row {self.unfair_by_row.index(by_row)} of {rows}"
        if shortfall > GROSS_SHORTFALL:
            return f"one {shortfall:.1f} standard deviations short in row {row} of {rows}, layer {layer}"
        return None


@dataclass(frozen=True)
class Realignment:
    """Routing that is not the router's, beside the experts that the reference picks when nothing is forced."""

    overlap: float
    """The share of the experts that the two have in common."""
    own_last_rows: NDArray[np.int64] = field(compare=False)
    how: str | None = None
    """In what way it is out of place, if one fits."""
    values: Sequence[list[float]] | None = None
    """The scores once that is undone, and the routing replayed."""


@dataclass(frozen=True)
class Scores:
    values: Sequence[list[float]]
    best: list[float]
    untempered: list[float]
    """The model's own logprob of each token that came."""
    tempered: list[float]
    """The same after the request's temperature."""
    replayed: Sequence[list[float]] | None = None
    router: RouterCheck | None = None
    wobble: list[float] | None = None
    """For each position, how far rounding noise moved the reference's own scores, if that was measured."""
    replayed_wobble: list[float] | None = None
    rounded: Sequence[list[float]] | None = None
    """`values` again, in the server's precision."""
    replayed_rounded: Sequence[list[float]] | None = None
    drawn: NDArray[np.float32] = field(default_factory=lambda: np.empty((0, DRAW_FIGURES), np.float32), compare=False)
    """For each drawn token: its rank, its probability, the likelier tokens' mass, its ratio to the best, and then the
    mass that each filter of `LADDERS` would remove."""
    problem: str | None = None
    """Why there are none: the job's checkpoint or adapter could not be loaded."""
    spectrum: Spectrum | None = field(default=None, compare=False)
    """Of the model's own logits, at the job's `surveyed` rows."""
    realignment: Realignment | None = None
    surveyed: Sequence[int] = ()
    """Those rows, if the reference chose them."""


@dataclass(frozen=True)
class Orders:
    location: str
    device: str
    dtype: str
    vocab_size: int
    trust_remote_code: bool
    precision: str = "bfloat16"
    """The server's: a dtype, or a key of `QUANTISED`."""
    longest: int = 0
    """The tokens of the longest sequence, whose cache needs room too."""
    more_follows: bool = False
    """The process waits for further jobs until it is ended."""


POLL_SECONDS = 0.02
PROGRESS = logging.getLogger("vllm_conformance.passed")
"""The reference process prints its name before the tokens of the jobs that it has just passed through the model."""


def folder_of_batch(root: Path, nth: int) -> Path:
    return root / str(nth) if nth else root


def why_it_failed(error: Exception) -> str:
    if isinstance(error, ConformanceError):
        return str(error)
    return f"The reference failed: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
