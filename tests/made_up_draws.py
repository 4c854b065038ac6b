"""Draws from a model's real distributions by a sampler that follows vLLM's, with noise and bfloat16's ties."""

from dataclasses import dataclass
from itertools import count

import ml_dtypes
import numpy as np

from vllm_conformance.auditing.draws.judge import WINDOW, Judge
from vllm_conformance.auditing.draws.window import Sample
from vllm_conformance.auditing.options import USUAL_NOISE
from vllm_conformance.reference.spectrum import Settings, Spectrum, band_edges

PLAIN, GREEDY = Settings(), Settings(0.0)
_prompts = count()


def logits_along(folder, records, most):
    """The model's logits at the first so many generated tokens."""
    import torch
    import transformers

    model, rows = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    for each in records:
        with torch.no_grad():
            logits = model(torch.tensor([each["prompt_token_ids"] + each["token_ids"]])).logits[0]
        rows.extend(logits[len(each["prompt_token_ids"]) - 1 : -1].numpy())
        if len(rows) >= most:
            break
    return np.array(rows[:most])


@dataclass(frozen=True)
class Made:
    """One rollout: for each token, the row of logits that it was drawn from."""

    rows: np.ndarray
    tokens: np.ndarray
    prompt: int


class Engine:
    """Its error stays the same for each row of logits, which is harder on a test than fresh noise."""

    def __init__(self, logits, noise=0.05, flips=0.0, seed=0):
        """`flips` is the share of rows that a router moves by ten times the noise."""
        self.random = random = np.random.default_rng(seed)
        sizes = noise * np.where(random.random((len(logits), 1)) < flips, 10, 1).astype(np.float32)
        noisy = logits + sizes * random.standard_normal(logits.shape, np.float32)
        self._logits, self._own = logits, noisy.astype(ml_dtypes.bfloat16).astype(np.float32)
        self._order = np.argsort(-self._own, axis=1, kind="stable")
        best_first, edges = np.argsort(-logits, axis=1), band_edges(logits.shape[1])
        self._ranks = best_first.argsort(1) + 1
        self._levels = np.take_along_axis(logits, best_first[:, (edges[:-1] + edges[1:] - 1) // 2], 1)
        self._totals = np.logaddexp.reduce(logits, axis=1)
        self._shift = np.logaddexp.reduce(self._own, axis=1) - self._totals
        self._last = None

    def _running(self, settings):
        if not self._last or self._last[0] != settings:
            ordered = np.take_along_axis(self._own, self._order, 1).astype(float)
            weights = np.exp((ordered - ordered[:, :1]) / (settings.temperature or 1))
            weights *= weights >= settings.min_p
            if settings.top_k:
                weights *= ordered >= ordered[:, [settings.top_k - 1]]
            weights *= weights.cumsum(1) - weights < settings.top_p * weights.sum(1, keepdims=True)
            weights[:, 1:] *= settings.temperature > 0
            self._last = settings, (weights / weights.sum(1, keepdims=True)).cumsum(1)
        return self._last[1]

    def rollouts(self, number, length, settings=PLAIN, one_seed=False):
        running, size = self._running(settings), self._logits.shape[1]
        rows = self.random.integers(len(running), size=(number, length))
        if one_seed:  # vLLM takes the token whose probability is largest beside its exponential draw.
            chances = np.zeros_like(running)
            np.put_along_axis(chances, self._order, np.diff(running, axis=1, prepend=0), 1)
            tokens = np.stack([(chances[at] / self.random.exponential(size=size)).argmax(1) for at in rows.T], 1)
        else:
            flat = (running + np.arange(len(running))[:, None]).ravel()
            tokens = self._order.ravel()[flat.searchsorted(rows + self.random.uniform(1e-9, 1 - 1e-9, rows.shape))]
        return [Made(*each, next(_prompts)) for each in zip(rows, tokens, strict=True)]

    def likelihood(self, made):
        return (self._logits[made.rows, made.tokens] - self._totals[made.rows]).sum()

    def sample(self, nth, made, stated):
        """`stated` is `None` if nothing was."""
        at, length = (made.rows, made.tokens), len(made.rows)
        spectrum = Spectrum(self._levels[made.rows], self._logits[at], self._ranks[at], self._logits.shape[1])
        gaps = np.abs(self._own[at] - self._logits[at] - self._shift[made.rows])
        places = np.arange(length)
        return Sample(nth, stated or PLAIN, bool(stated), made.tokens, made.prompt, places, spectrum, gaps, length)

    def judged(self, rollouts, stated=PLAIN, window=WINDOW):
        """`stated` may be a list, with an entry for each rollout."""
        judge = Judge(USUAL_NOISE, window)
        for nth, made in enumerate(rollouts):
            judge.add(self.sample(nth, made, stated[nth] if isinstance(stated, list) else stated))
        return judge.conclude()

    def harmless(self, kind, number, length, settings=PLAIN):
        """Rollouts of a healthy engine, after something of `HARMLESS` was done to them."""
        if kind in ("likeliest tenth", "least likely half"):
            ranked = sorted(
                self.rollouts(number * (10 if "tenth" in kind else 2), length, settings), key=self.likelihood
            )
            return ranked[-number:] if "tenth" in kind else ranked[:number]
        rollouts = self.rollouts(number, length, settings, one_seed=kind == "one seed")
        if kind == "copies":
            return [rollouts[nth // 8] for nth in range(number)]
        template = self.random.integers(self._logits.shape[1], size=max(length // 16, 1))
        for each in rollouts:
            if kind == "template":
                at = self.random.integers(length - len(template))
                each.tokens[at : at + len(template)] = template
            elif kind == "best token suppressed":  # As `min_tokens` does, where the model would stop.
                at = self.random.integers(length)
                each.tokens[at] = self._order[each.rows[at], self.random.geometric(0.3)]
        return rollouts


HARMLESS = (
    "nothing",
    "likeliest tenth",
    "least likely half",
    "one seed",
    "copies",
    "template",
    "best token suppressed",
)
