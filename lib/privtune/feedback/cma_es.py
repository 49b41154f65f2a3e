"""CMA-ES from the `cmaes` package, behind the same ask and tell as the other searches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from privtune.checks import whole
from privtune.errors import InputError
from privtune.feedback.keys import KeyParameters
from privtune.feedback.search import Search, default_batch


class CMAES(Search):
    """Separable CMA-ES, whose covariance is diagonal: a full one would take d³ steps a batch.

    It answers with its distribution's mean. `sigma` is the first deviation, which it then adapts.
    """

    # A slot is not in vars(), so `save` leaves the package's object out, and `load` rebuilds it from `_told`.
    __slots__ = ("_optimiser",)

    def __init__(
        self,
        keys: KeyParameters,
        sigma: float = 0.03,
        batch_size: int | None = None,
        seed: int = 0,
        *,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys, sigma, seed, weights)
        if len(keys) < 2:
            raise InputError("CMA-ES needs at least two key parameters. Select more, or use PPS.")
        self.batch_size = whole("batch_size", default_batch(len(keys)) if batch_size is None else batch_size, 4)
        self.smallest_batch, self.origin = self.batch_size, self.theta
        self._told: list[tuple[int, list[float]]] = []  # each batch's seed and scores
        self._optimiser = self._started()

    def load(self, path: str | Path) -> None:
        super().load(path)
        self._optimiser = self._started()
        for seed, scores in self._told:
            self._learn(self._sample(seed), scores)

    def _propose(self, limit: int | None) -> Tensor:
        self._seed = int(torch.randint(2**31, (), generator=self.generator))
        return self._sample(self._seed)

    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        if fitness.min() < fitness.max():  # flat scores have no order to learn from
            self._learn(candidates, fitness.tolist())
            self._told.append((self._seed, fitness.tolist()))
            self.theta = torch.tensor(self._optimiser.mean, dtype=self.theta.dtype)

    def _started(self) -> Any:
        from cmaes import SepCMA  # here, so that `import privtune` works without the package

        return SepCMA(self.origin.numpy().astype(float), self.sigma, population_size=self.batch_size)

    def _sample(self, seed: int) -> Tensor:
        self._optimiser.reseed_rng(seed)
        return torch.from_numpy(np.stack([self._optimiser.ask() for _ in range(self.batch_size)])).to(self.theta)

    def _learn(self, candidates: Tensor, scores: list[float]) -> None:
        self._optimiser.tell([(x, -score) for x, score in zip(candidates.double().numpy(), scores, strict=True)])
