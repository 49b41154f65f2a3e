"""The feedback paper's "dynamic random search" (appendix B.5)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from privtune.checks import whole
from privtune.feedback.keys import KeyParameters
from privtune.feedback.search import Search, default_batch


class RandomSearch(Search):
    """Samples around the `keep` best candidates so far, and answers with the best.

    Its first query is the starting point, so it never answers with something that scored worse.
    """

    def __init__(
        self,
        keys: KeyParameters,
        sigma: float = 0.1,
        batch_size: int | None = None,
        seed: int = 0,
        *,
        keep: int = 3,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys, sigma, seed, weights)
        self.batch_size = whole("batch_size", default_batch(len(keys)) if batch_size is None else batch_size)
        self.smallest_batch, self.keep = self.batch_size, whole("keep", keep)
        self._best = self.theta.new_empty(0, len(self.theta))
        self._fitness = torch.empty(0, dtype=torch.float64)

    @property
    def compares_batches(self) -> bool:
        return True

    def _propose(self, limit: int | None) -> Tensor:
        noise = self.sigma * self._normal(self.batch_size, len(self.theta))
        if len(self._best) == 0:
            noise[0] = 0
            return self.theta + noise
        return self._best[torch.randint(len(self._best), (self.batch_size,), generator=self.generator)] + noise

    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        pool, scores = torch.cat([self._best, candidates]), torch.cat([self._fitness, fitness])
        order = scores.argsort(descending=True, stable=True)[: self.keep]
        self._best, self._fitness = pool[order], scores[order]
        self.theta = self._best[0]
