"""Performance-guided Parameter Search: Algorithm 1 of the feedback paper and, with `weights`, Algorithm 3."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from privtune.checks import positive, whole
from privtune.errors import InputError
from privtune.feedback.keys import KeyParameters
from privtune.feedback.search import Search, default_batch


class PPS(Search):
    """Follows a gradient estimated from the scores of Gaussian perturbations of deviation `sigma`.

    `step` is the paper's eta / sigma. `antithetic` mirrors each perturbation, and `z_score` standardises a
    batch's scores. The batch size defaults to 4 + floor(3 ln d), made even.
    """

    def __init__(
        self,
        keys: KeyParameters,
        sigma: float = 0.1,
        step: float = 0.01,
        batch_size: int | None = None,
        seed: int = 0,
        *,
        antithetic: bool = True,
        z_score: bool = True,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys, sigma, seed, weights)
        self.step, self.antithetic, self.z_score = positive("step", step), bool(antithetic), bool(z_score)
        self.batch_size = whole("batch_size", default_batch(len(keys)) if batch_size is None else batch_size, 2)
        self.smallest_batch = self.batch_size
        if antithetic and self.batch_size % 2:
            raise InputError(
                f"Antithetic sampling works in pairs, so batch_size must be even, not {batch_size}. "
                f"Use {self.batch_size + 1}, or antithetic=False."
            )

    def _propose(self, limit: int | None) -> Tensor:
        b, d = self.batch_size, len(self.theta)
        self._delta = mirrored(self._normal(b // 2, d)) if self.antithetic else self._normal(b, d)  # line 2
        return self.theta.add(self._delta, alpha=self.sigma)  # line 3

    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        # Line 5. Eq. 4 subtracts, because its feedback is an error. Ours is a score.
        self.theta = self.theta + self.step * ascent(self._delta, fitness, self.z_score)


def mirrored(delta: Tensor) -> Tensor:
    """Antithetic pairs: row b - j + 1 is minus row j."""
    return torch.cat([delta, -delta.flip(0)])


def ascent(delta: Tensor, fitness: Tensor, z_score: bool = True) -> Tensor:
    """The mean in Eq. 4: each perturbation, weighted by its score."""
    scores = fitness.tolist()  # on so few numbers, Python is quicker than torch
    mean = math.fsum(scores) / len(scores)
    deviation = math.hypot(*(score - mean for score in scores)) / math.sqrt(len(scores))
    if deviation <= 1e-12 * abs(mean):  # rounded scores are often all the same, and then point nowhere
        return torch.zeros_like(delta[0])
    weights = [(score - mean) / deviation if z_score else score for score in scores]
    return delta.new_tensor(weights) @ delta / len(weights)
