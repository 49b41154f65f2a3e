"""Guided search, which is ours and not the feedback paper's: PPS on how to mix a few directions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from privtune.checks import positive, whole
from privtune.errors import InputError
from privtune.feedback.keys import KeyParameters
from privtune.feedback.pps import ascent, mirrored
from privtune.feedback.search import Search
from privtune.rows import as_tensor


class GuidedSearch(Search):
    """Answers with `keys.vector() + mix @ directions`, and spends its queries on `mix` alone.

    `directions` is [k, d], as `learn_directions` gives. The mix starts even, so `theta` is of use before any query.
    `sigma` and `step` are PPS's, as shares of a direction.
    """

    def __init__(
        self,
        keys: KeyParameters,
        directions: Any,
        sigma: float = 0.1,
        step: float = 0.04,
        batch_size: int = 10,
        seed: int = 0,
        *,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(keys, sigma, seed, weights)
        self.step, self.batch_size = positive("step", step), whole("batch_size", batch_size, 2)
        if self.batch_size % 2:
            raise InputError(f"Guided search samples in pairs, so batch_size must be even. Use {self.batch_size + 1}.")
        self.smallest_batch = 2
        self.origin, self.directions = self.theta, _checked(directions, self.theta)
        self.mix = self.theta.new_full([len(self.directions)], 1 / len(self.directions))
        self.theta = self._mixed(self.mix)

    def _propose(self, limit: int | None) -> Tensor:
        queries = self.batch_size if limit is None else min(self.batch_size, limit)
        self._delta = mirrored(self._normal(queries // 2, len(self.mix)))
        return self._mixed(self.mix + self.sigma * self._delta)

    def _update(self, candidates: Tensor, fitness: Tensor) -> None:
        share = len(fitness) / self.batch_size  # a short last batch knows less, and moves less
        self.mix = self.mix + share * self.step * ascent(self._delta, fitness)
        self.theta = self._mixed(self.mix)

    def _mixed(self, mix: Tensor) -> Tensor:
        return self.origin + mix @ self.directions


def _checked(directions: Any, theta: Tensor) -> Tensor:
    if isinstance(directions, list | tuple) and directions and all(isinstance(row, Tensor) for row in directions):
        directions = [row.tolist() for row in directions]
    found = as_tensor(directions, "directions").to(theta, copy=True)
    if found.ndim != 2 or found.shape[1] != len(theta) or len(found) == 0:
        raise InputError(
            f"directions must have shape [k, {len(theta)}] with k at least 1, not {list(found.shape)}. "
            "Get them from learn_directions, with the same key parameters."
        )
    if not found.isfinite().all():
        raise InputError("The directions hold NaN or infinity. Learn them again at a lower rate.")
    if not found.any():
        raise InputError("The directions are all zero, so no mix would change the model. Use shifts that it feels.")
    return found
