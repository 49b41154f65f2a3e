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
        self._replay()

    def _propose(self, limit: int | None) -> Tensor:
        self._seed = int(torch.randint(2**31, (), generator=self.generator))
        return torch.from_numpy(self._sample(self._seed)).to(self.theta)

    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        if fitness.min() < fitness.max():  # flat scores have no order to learn from
            try:
                self._learn(self._seed, fitness.tolist())
            except (AssertionError, ArithmeticError):
                self._replay()
                raise InputError(
                    f"CMA-ES overflowed after {len(self._told)} batch(es) from a sigma of {self.sigma:g}. Its answer "
                    "so far is in theta. Start again with a sigma near the size of the key parameters."
                ) from None
            self._told.append((self._seed, fitness.tolist()))
            self.theta = torch.tensor(self._optimiser.mean, dtype=self.theta.dtype)

    def _started(self) -> Any:
        from cmaes import SepCMA  # here, so that `import privtune` works without the package

        return SepCMA(self.origin.numpy().astype(float), self.sigma, population_size=self.batch_size)

    def _replay(self) -> None:
        self._optimiser = self._started()
        for seed, scores in self._told:
            self._learn(seed, scores)

    def _sample(self, seed: int) -> np.ndarray:
        self._check_memory(2 * self.batch_size)  # in double precision
        self._optimiser.reseed_rng(seed)
        return np.stack([self._optimiser.ask() for _ in range(self.batch_size)])

    @np.errstate(over="raise", invalid="raise")
    def _learn(self, seed: int, scores: list[float]) -> None:
        drawn = self._sample(seed)
        scored = drawn.astype(self.theta.numpy().dtype).astype(float)
        # Once sigma nears the candidates' rounding, that would look like a long step, and sigma would explode.
        points = scored if (abs(scored - drawn) <= 0.1 * drawn.std(axis=0)).all() else drawn
        self._optimiser.tell([(x, -score) for x, score in zip(points, scores, strict=True)])
