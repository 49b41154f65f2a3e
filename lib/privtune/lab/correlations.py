"""Correlations among the trials of a search, which are neither independent nor of equal length."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from privtune.lab.intervals import RESAMPLES, Estimate

Columns = dict[str, np.ndarray]

# For a claim whose trials were run but give no estimate. It allows every value, so the verdict is "unclear".
TOO_FEW = Estimate(np.nan, -np.inf, np.inf, "configurations, of which too few are usable")


def by_configuration(statistic: Callable[[Columns], float], trials: pd.DataFrame) -> Estimate | None:
    """A statistic of the trials' numeric columns, with a bootstrap interval that draws whole configurations.

    Where too few trials vary for it to be defined in nine draws out of ten, there is no estimate.
    """
    columns = {name: trials[name].to_numpy(float) for name in trials.select_dtypes(["number", "bool"])}
    members = list(trials.groupby("configuration").indices.values())
    if len(members) < 4 or not np.isfinite(value := statistic(columns)):
        return None
    draws = np.random.RandomState(0).randint(len(members), size=(RESAMPLES, len(members)))
    samples = (np.concatenate([members[number] for number in draw]) for draw in draws)
    values = np.array([statistic({name: column[rows] for name, column in columns.items()}) for rows in samples])
    if np.isfinite(values).mean() < 0.9:
        return None
    low, high = np.nanquantile(values, [0.025, 0.975])
    return Estimate(value, float(low), float(high), "configurations")


def correlation(trials: pd.DataFrame, first: str, second: str, given: Sequence[str] = ()) -> Estimate | None:
    """Pearson's correlation of two columns, once what the `given` ones explain linearly is taken out of both."""

    def statistic(columns: Columns) -> float:
        a, b = (residuals(columns, name, given) for name in (first, second))
        return float(a @ b / np.sqrt((a @ a) * (b @ b))) if min(a @ a, b @ b) > 1e-12 else np.nan

    return by_configuration(statistic, trials[list(dict.fromkeys(["configuration", first, second, *given]))].dropna())


def residuals(columns: Columns, name: str, given: Sequence[str]) -> np.ndarray:
    """What is left of a column after a least-squares fit on the `given` ones and a constant."""
    design = np.column_stack([np.ones(len(columns[name])), *(columns[each] for each in given)])
    return columns[name] - design @ np.linalg.lstsq(design, columns[name], rcond=None)[0]
