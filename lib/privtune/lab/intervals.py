"""95% intervals that count both the runs and the rows as noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import stats

RESAMPLES = 1000
MISS = 0.05  # how often an interval may miss the truth

Bounds = Callable[[float], tuple[float, float]]  # from such a share to the interval's ends


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, and what that interval resamples. `bounds` gives it at other levels."""

    value: float
    low: float
    high: float
    over: str
    bounds: Bounds | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, value: float, bounds: Bounds, over: str) -> "Estimate":
        low, high = bounds(MISS)
        return cls(float(value), float(low), float(high), over, bounds)

    def at(self, miss: float) -> tuple[float, float]:
        """The interval that misses the truth this often. Without `bounds`, the value is taken as normal."""
        if self.bounds:
            return self.bounds(miss)
        if not np.isfinite(self.value):
            return self.low, self.high
        stretch = stats.norm.isf(miss / 2) / stats.norm.isf(MISS / 2)
        return self.value - stretch * (self.value - self.low), self.value + stretch * (self.high - self.value)

    def among(self, number: int) -> "Estimate":
        """The same, widened so that `number` such intervals all hold together 95% of the time (Bonferroni)."""
        return Estimate.of(self.value, lambda miss: self.at(miss / number), self.over)

    def clipped(self, least: float, most: float) -> "Estimate":
        """The same, with its interval cut to the values that are possible."""
        return Estimate.of(self.value, lambda miss: tuple(np.clip(self.at(miss), least, most)), self.over)

    def shifted(self, by: float) -> "Estimate":
        return Estimate.of(self.value + by, lambda miss: tuple(np.add(self.at(miss), by)), self.over)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def over_runs(values: Any, over: str, groups: Any = None) -> Estimate:
    """The mean of independent runs, with Student's interval. For a comparison, pass paired differences.

    Runs with the same value in `groups`, such as those that start from one network, are averaged and count as one.
    """
    return with_row_variance(_by_group(values, groups), 0.0, over)


def over_runs_and_rows(
    statistic: Callable[[np.ndarray], np.ndarray], rows: int, over: str, groups: Any = None
) -> Estimate:
    """The mean of a statistic over runs that were all measured on the same pool of rows.

    `statistic` maps row weights [resamples, rows] to values [resamples, runs]. The rows' share of the variance
    comes from a bootstrap, and is added to the variance between runs. `groups` are as in `over_runs`.
    """
    values = _by_group(statistic(np.ones((1, rows)))[0], groups)
    return with_row_variance(values, float(statistic(_resampled(rows)).mean(axis=1).var(ddof=1)), over)


def percent(weights: np.ndarray, flags: Any, among: Any = None) -> np.ndarray:
    """For each resample and run, the percentage of that run's `flags` that are set, `among` its marked rows."""
    flags = np.stack(list(flags)).astype(float)
    among = np.ones_like(flags) if among is None else np.stack(list(among)).astype(float)
    return 100 * (weights @ (flags * among).T) / (weights @ among.T)


def paired_points(first: Any, second: Any, over: str, among: Any = None, groups: Any = None) -> Estimate:
    """`first` minus `second` in percentage points, from each run's flags on the same rows."""
    differences = np.stack(list(first)).astype(float) - np.stack(list(second))
    return over_runs_and_rows(lambda w: percent(w, differences, among), differences.shape[1], over, groups)


def share(flags: Any, over: str) -> Estimate:
    """The percentage of independent tries that succeed, with Clopper and Pearson's interval."""
    tries = stats.binomtest(int(np.sum(flags)), len(flags))
    return Estimate.of(100 * tries.statistic, lambda miss: tuple(100 * np.array(tries.proportion_ci(1 - miss))), over)


def extreme(pick: Callable[..., float], estimates: Sequence[Estimate]) -> Estimate:
    """The `min` or `max` of several estimates. The extreme of noisy numbers is partly luck, so each is widened."""

    def bounds(miss: float) -> tuple[float, float]:
        lows, highs = zip(*(each.at(miss / len(estimates)) for each in estimates), strict=True)
        return pick(lows), pick(highs)

    return Estimate.of(pick(each.value for each in estimates), bounds, estimates[0].over)


def worst_of(differences: np.ndarray, over: str) -> Estimate:
    """The highest of several runs' mean row `differences` [runs, rows]."""
    return extreme(max, [over_runs(run, over) for run in differences])


def _by_group(values: Any, groups: Any) -> np.ndarray:
    values = np.asarray(values, float)
    if groups is None:
        return values
    return np.array([values[np.asarray(groups) == group].mean() for group in np.unique(groups)])


@lru_cache(maxsize=1)
def _resampled(rows: int) -> np.ndarray:
    """How often each row is drawn in each resample. NumPy keeps this generator's stream the same in every release."""
    draws = np.random.RandomState(0).randint(rows, size=(RESAMPLES, rows))
    return np.stack([np.bincount(each, minlength=rows) for each in draws]).astype(float)


def with_row_variance(values: np.ndarray, row_variance: float, over: str) -> Estimate:
    """The mean of runs on the same rows, given the variance that those rows cause.

    Each variance keeps its own quantile (Banerjee's interval). Pooled degrees of freedom cover too seldom with two or
    three runs, which often agree by luck.
    """
    mean, runs = float(values.mean()), len(values)
    if runs < 2:
        return Estimate(mean, -np.inf, np.inf, over)

    def bounds(miss: float) -> tuple[float, float]:
        between_runs = stats.t.isf(miss / 2, runs - 1) * values.std(ddof=1) / runs**0.5
        margin = np.hypot(between_runs, stats.norm.isf(miss / 2) * row_variance**0.5)
        return mean - margin, mean + margin

    return Estimate.of(mean, bounds, over)
