"""Whether a tuned model is better than the one it came from, on rows that no query saw."""

from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from privtune.errors import InputError
from privtune.feedback.metrics import build_metric

_RESAMPLES = 400


@dataclass(frozen=True)
class Verdict:
    """The scores `before` and `after` tuning on so many `rows`, and a 90% `interval` of the gain."""

    before: float
    after: float
    interval: tuple[float, float]
    rows: int

    @property
    def deploy(self) -> bool:
        """Whether the whole interval is above zero. A model that is no better passes about one time in twenty."""
        return self.interval[0] > 0

    def __str__(self) -> str:
        return (
            f"{'Deploy the tuned model' if self.deploy else 'Keep the original model'}: {self.before:.3g} before and "
            f"{self.after:.3g} after on {self.rows:,} rows kept aside, a gain of {self.interval[0]:.2g} to "
            f"{self.interval[1]:.2g}."
        )


def split(rows: int, aside: Any) -> tuple[Tensor, Tensor]:
    """The row numbers to score on, in order, and those of the share `aside`. They depend on nothing but `rows`."""
    count = round(rows * float(aside)) if isinstance(aside, Real) and 0 < float(aside) < 1 else 0
    if not 10 <= count < rows:
        raise InputError(f"aside must be a share between 0 and 1 that holds 10 rows or more, not {aside!r} of {rows}.")
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
    return order[count:].sort().values, order[:count]


def judge(
    outputs: Tensor, labels: Tensor, groups: Tensor | None, weighted: list[tuple[Any, float]], probabilities: bool
) -> Verdict:
    """Compare two models' `outputs` [2, rows, ...] by a paired bootstrap, which suits any metric."""

    def scores(index: Tensor) -> np.ndarray:
        given = (labels[index], None if groups is None else groups[index], probabilities)
        return np.sum([weight * np.array(build_metric(m, *given)(outputs[:, index])) for m, weight in weighted], axis=0)

    rows, gains = len(labels), []
    before, after = scores(torch.arange(rows))
    generator = torch.Generator().manual_seed(0)
    for _ in range(_RESAMPLES):
        with suppress(InputError):  # a resample may lack a class or a group
            gains.append(np.diff(scores(torch.randint(rows, (rows,), generator=generator))))
    low, high = np.quantile(gains, [0.05, 0.95]).tolist()
    return Verdict(float(before), float(after), (low, high), rows)
