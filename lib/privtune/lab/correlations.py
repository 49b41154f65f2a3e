"""Correlations and spreads among the trials of a search, which are neither independent nor of equal length."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import ThreadpoolController

from privtune.lab.intervals import Estimate
from privtune.leakage.recipes import RECIPE_FIELDS

Columns = dict[str, np.ndarray]
_BLAS = ThreadpoolController()

# For a claim whose trials were run but give no estimate. It allows every value, so the verdict is "unclear".
TOO_FEW = Estimate(np.nan, -np.inf, np.inf, "configurations, of which too few are usable")


def by_configuration(statistic: Callable[[Columns], float], trials: pd.DataFrame) -> Estimate | None:
    """A statistic of the trials' numeric columns, with a jackknife interval that leaves out whole configurations.

    Where too few trials vary for it to be defined without each of them, there is no estimate.
    """
    columns = _numeric(trials)
    others = [(trials.configuration != each).to_numpy() for each in trials.configuration.unique()]
    if len(others) < 4:
        return None
    with _BLAS.limit(limits=1):  # on a busy machine, the threads of so many small fits wait minutes for each other
        value = statistic(columns)
        without = np.array([statistic({name: column[rows] for name, column in columns.items()}) for rows in others])
    if not np.isfinite([value, *without]).all():
        return None
    error = without.std() * (len(others) - 1) ** 0.5

    def bounds(miss: float) -> tuple[float, float]:
        margin = stats.t.isf(miss / 2, len(others) - 1) * error
        return value - margin, value + margin

    return Estimate.of(value, bounds, "configurations")


def correlation(trials: pd.DataFrame, first: str, second: str, given: Sequence[str] = ()) -> Estimate | None:
    """Pearson's correlation of two columns, once what the `given` ones explain linearly is taken out of both."""

    def fishers_z(columns: Columns) -> float:
        a, b = (residuals(columns, name, given) for name in (first, second))
        if min(a @ a, b @ b) < 1e-12:
            return np.nan
        return np.arctanh(np.clip(a @ b / np.sqrt((a @ a) * (b @ b)), -1 + 1e-9, 1 - 1e-9))

    z = by_configuration(fishers_z, trials[list(dict.fromkeys(["configuration", first, second, *given]))].dropna())
    return z and Estimate.of(np.tanh(z.value), lambda miss: tuple(np.tanh(z.at(miss))), z.over)


def spread(trials: pd.DataFrame, name: str, given: Sequence[str] = ()) -> Estimate | None:
    """How far apart the 10th and 90th percentiles of a column lie, once the `given` ones are allowed for.

    Each configuration counts once, by its last trial. So few have no percentiles to read off, and the range is that of
    a normal distribution with their deviation.
    """
    columns = _numeric(trials.drop_duplicates("configuration", keep="last"))
    design = np.column_stack([np.ones(len(columns[name])), *(columns[each] for each in given)])
    if len(design) < 3 or (freedom := len(design) - np.linalg.matrix_rank(design)) < 2:
        return None
    reach = 2 * stats.norm.ppf(0.9) * np.linalg.norm(residuals(columns, name, given))

    def bounds(miss: float) -> tuple[float, float]:
        return reach / np.sqrt(stats.chi2.ppf([1 - miss / 2, miss / 2], freedom))

    return Estimate.of(reach / freedom**0.5, bounds, "configurations")


def views(trials: pd.DataFrame) -> dict[str, tuple[pd.DataFrame, list[str]]]:
    """Three ways to look at a search, or at several together: which trials, and what is allowed for.

    Each search keeps a level of its own. Searches try many of the same recipes, and a recipe counts once.
    """
    levels = pd.get_dummies(trials.groupby(["main", "private", "seed"]).ngroup(), prefix="search", drop_first=True)
    if len(levels.columns):
        recipe = trials.groupby(RECIPE_FIELDS).ngroup()
        trials = trials.assign(configuration=recipe, **levels)
    usable, given = trials[trials.status == "ok"], ["log_epochs", *levels]
    return {
        "all": (trials, given),
        "not collapsed": (usable, given),
        "at equal accuracy": (usable, [*given, "accuracy"]),
    }


def spread_at_equal_accuracy(trials: pd.DataFrame, near: float) -> Estimate | None:
    """The `spread` of risk among the usable trials whose error is that `near` the least of their pair of tasks."""
    usable, given = views(trials)["at equal accuracy"]
    least = usable.groupby(["main", "private"]).error.transform("min")
    return spread(usable[usable.error <= least + near], "risk", given)


def with_risk(trials: pd.DataFrame, feature: str, risk: str = "risk") -> dict[str, Estimate | None]:
    """A feature's correlation with the column `risk`, in each of the `views`."""
    return {view: correlation(rows, feature, risk, given) for view, (rows, given) in views(trials).items()}


def lead_of_rate_and_decay(trials: pd.DataFrame, given: list[str]) -> Estimate | None:
    """How much more of the variance in risk those two explain than the other settings do, by adjusted R squared."""

    def explained(columns: Columns, features: list[str]) -> float:
        before, after = (residuals(columns, "risk", names) for names in (given, given + features))
        free = len(before) - len(given) - 1
        if free <= len(features) or before @ before < 1e-12:
            return np.nan
        return 1 - (after @ after / (free - len(features))) / (before @ before / free)

    ours, others = ["log_rate", "log_decay"], ["batch_size", "focal", "sgd", "arcface", "cosface"]
    return by_configuration(lambda columns: explained(columns, ours) - explained(columns, others), trials)


def _numeric(trials: pd.DataFrame) -> Columns:
    return {name: trials[name].to_numpy(float) for name in trials.select_dtypes(["number", "bool"])}


def residuals(columns: Columns, name: str, given: Sequence[str]) -> np.ndarray:
    """What is left of a column after a least-squares fit on the `given` ones and a constant."""
    design = np.column_stack([np.ones(len(columns[name])), *(columns[each] for each in given)])
    return columns[name] - design @ np.linalg.lstsq(design, columns[name], rcond=None)[0]
