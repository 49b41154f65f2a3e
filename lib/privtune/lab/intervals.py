"""95% intervals that count both the runs and the rows as noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import stats

RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, and what that interval resamples."""

    value: float
    low: float
    high: float
    over: str

    def clipped(self, least: float, most: float) -> "Estimate":
        """The same, with its interval cut to the values that are possible."""
        return Estimate(self.value, max(self.low, least), min(self.high, most), self.over)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def over_runs(values: Any, over: str) -> Estimate:
    """The mean of independent runs, with Student's interval. For a comparison, pass paired differences."""
    return with_row_variance(np.asarray(values, float), 0.0, over)


def over_runs_and_rows(
    statistic: Callable[[np.ndarray], np.ndarray], rows: int, over: str, groups: Any = None
) -> Estimate:
    """The mean of a statistic over runs that were all measured on the same pool of rows.

    `statistic` maps row weights [resamples, rows] to values [resamples, runs]. The rows' share of the variance
    comes from a bootstrap, and is added to the variance between runs. Runs with the same value in `groups`,
    such as those that start from one network, are averaged and count as one.
    """
    values = statistic(np.ones((1, rows)))[0]
    if groups is not None:
        values = np.array([values[np.asarray(groups) == group].mean() for group in np.unique(groups)])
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


def worst_of(differences: np.ndarray, over: str) -> Estimate:
    """The highest of several runs' mean row `differences` [runs, rows], with Bonferroni's bounds on it."""
    runs, rows = differences.shape
    means = differences.mean(axis=1)
    margins = stats.norm.ppf(1 - 0.025 / runs) * differences.std(axis=1, ddof=1) / rows**0.5
    return Estimate(float(means.max()), float((means - margins).max()), float((means + margins).max()), over)


@lru_cache(maxsize=1)
def _resampled(rows: int) -> np.ndarray:
    """How often each row is drawn in each resample. NumPy keeps this generator's stream the same in every release."""
    draws = np.random.RandomState(0).randint(rows, size=(RESAMPLES, rows))
    return np.stack([np.bincount(each, minlength=rows) for each in draws]).astype(float)


def with_row_variance(values: np.ndarray, row_variance: float, over: str) -> Estimate:
    """The mean of runs on the same rows, given the variance that those rows cause."""
    mean, runs = float(values.mean()), len(values)
    if runs < 2:
        return Estimate(mean, -np.inf, np.inf, over)
    run_variance = float(values.var(ddof=1)) / runs
    total = run_variance + row_variance
    # Satterthwaite's degrees of freedom, with the bootstrap's variance taken as known.
    freedom = (runs - 1) * (total / run_variance) ** 2 if run_variance > 1e-6 * total else np.inf
    margin = float(stats.t.ppf(0.975, freedom)) * total**0.5
    return Estimate(mean, mean - margin, mean + margin, over)
