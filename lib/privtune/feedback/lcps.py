"""Layerwise Coordinate Parameter Search: Algorithm 2 of the feedback paper."""

from collections.abc import Sequence

import torch
from torch import Tensor

from privtune.checks import positive, whole
from privtune.feedback.keys import KeyParameters
from privtune.feedback.pps import ascent, mirrored
from privtune.feedback.search import Search


class LCPS(Search):
    """PPS on one layer (one key tensor) at a time. A round sweeps all layers, then revisits the important ones.

    A layer's unit of queries is its size over `divisor`, even and at least 2. `batch_size` is the queries of
    a whole round, by default those of the sweep and 400 more; the sweep is never cut. `beta` is the rate at
    which importance grows, for scores between 0 and 1. Without `importance`, revisits are uniform.
    """

    def __init__(
        self,
        keys: KeyParameters,
        sigma: float = 0.1,
        step: float = 0.01,
        batch_size: int | None = None,
        seed: int = 0,
        *,
        divisor: int = 32,
        beta: float = 100.0,
        importance: bool = True,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys, sigma, seed, weights)
        self.step, self.beta, self.importance = (positive("step", step), positive("beta", beta), bool(importance))
        divisor = whole("divisor", divisor)
        self.units = [max(2, (part.stop - part.start) // divisor // 2 * 2) for part in keys.layers.values()]
        self.batch_size = sum(self.units) + 400 if batch_size is None else whole("batch_size", batch_size, 2)
        self.smallest_batch = 2
        self.alpha = torch.zeros(len(self.units), dtype=torch.float64)
        self.queries = [0] * len(self.units)  # spent on each layer so far
        self._swept, self._spare = 0, max(0, self.batch_size - sum(self.units))
        self._owed: list[float] = []  # the layer, queries and mean score of a sweep step whose gain is not yet known

    @property
    def probabilities(self) -> Tensor:
        return self.alpha.softmax(dim=0)  # Eq. 5

    @property
    def compares_batches(self) -> bool:
        return self.importance

    def _propose(self, limit: int | None) -> Tensor:
        if self._swept == len(self.units) and self._spare < 2:  # line 1; an odd query left over is kept
            self._swept, self._spare = 0, self._spare + max(0, self.batch_size - sum(self.units))
        if self._swept < len(self.units):  # line 2
            self._layer, queries = self._swept, self.units[self._swept]
        else:  # lines 8 and 9; a last, smaller batch recycles what would not fill a unit
            self._layer = int(torch.multinomial(self.probabilities, 1, generator=self.generator))
            queries = min(self.units[self._layer], self._spare)
        queries = queries if limit is None else min(queries, limit)
        self._check_memory(queries)
        part = self._part()
        self._delta = mirrored(self._normal(queries // 2, part.stop - part.start))
        candidates = self.theta.repeat(len(self._delta), 1)
        candidates[:, part] += self.sigma * self._delta
        return candidates

    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        self.theta = self.theta.clone()
        self.theta[self._part()] += self.step * ascent(self._delta, fitness)  # lines 3 and 10
        self.queries[self._layer] += len(fitness)
        mean = float(fitness.mean())
        # Lines 4 and 6. A batch is centred on the result of the step before it, so its mean measures that step.
        if self._owed and self.importance:
            layer, queries, before = self._owed
            self.alpha[int(layer)] += self.beta * max(0.0, mean - before) / queries
        if self._swept < len(self.units):
            self._swept, self._owed = self._swept + 1, [self._layer, len(fitness), mean]
        else:
            self._spare, self._owed = self._spare - len(fitness), []

    def _part(self) -> slice:
        return slice(*self.layers[self._layer][1:])
