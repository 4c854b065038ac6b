"""Which hidden filters the draws would have shown."""

from collections import Counter
from dataclasses import dataclass, field

from vllm_conformance.auditing.draws.accounts import PER_SETTING, narrowed
from vllm_conformance.auditing.draws.chances import Flaws, Sampling, Table
from vllm_conformance.auditing.draws.window import Window
from vllm_conformance.reference.draws import Cut

_LADDERS = {"top_k": (2, 5, 10, 20, 50, 100, 200, 500, 1000), "top_p": (0.5, 0.8, 0.9, 0.95, 0.99)}
_MATTERS = 0.005
"""A filter that removes less of the mass is not worth a note."""
_MARGIN = 1.5
"""Each draw that a filter would have removed gives evidence of about 1, less what noise and bad luck take."""
_ENOUGH = 2_000
"""So many draws tell how much a filter removes."""


@dataclass
class Sight:
    seen: set[Cut] = field(default_factory=set)
    matter: set[Cut] = field(default_factory=set)

    def add(self, window: Window, settings: Table, flaws: Flaws, threshold: float) -> None:
        sampled = window.counts & (settings[0, window.owners] > 0)
        if not (count := int(sampled.sum())):
            return
        few = window.with_draws(sampled & (sampled.cumsum() % -(-count // _ENOUGH) == 0))
        tempered = Sampling(few.drawn, flaws).under(assumed := few.for_draws(settings))
        whole, removed = tempered.mass(tempered.kept(assumed)), Counter[Cut]()
        for cut in (Cut(name, value) for name, ladder in _LADDERS.items() for value in ladder):
            if (narrower := narrowed(assumed, cut)) is not None:
                removed[cut] = (1 - tempered.mass(tempered.kept(narrower)) / whole).mean()
        needed = _MARGIN * (threshold + PER_SETTING) * window.clumping / count
        self.seen |= {cut for cut, share in removed.items() if share > needed}
        self.matter |= {cut for cut, share in removed.items() if share > _MATTERS}

    @property
    def widest(self) -> dict[str, float | None]:
        return {name: max((cut.value for cut in self.seen if cut.name == name), default=None) for name in _LADDERS}

    def note(self, draws: int) -> str | None:
        if not (missed := self.matter - self.seen):
            return None
        first = (min((cut.value for cut in missed if cut.name == name), default=None) for name in _LADDERS)
        blind = " or ".join(f"{name} {value:g}" for name, value in zip(_LADDERS, first, strict=True) if value)
        visible = " or ".join(f"{name} up to {value:g}" for name, value in self.widest.items() if value)
        could = f"would have shown a hidden {visible} in all rollouts, but are" if visible else "are"
        return f"The {draws:,} independent draws {could} too few to show a hidden {blind}, or a wider one."
