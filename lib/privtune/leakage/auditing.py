"""`audit`: how much embeddings reveal of a private attribute, to the strongest of a panel of adversaries."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from privtune.checks import whole
from privtune.errors import InputError
from privtune.leakage import panel
from privtune.leakage.risk import floor, risk, risk_interval

PARTS = {"train": 0.5, "choose": 0.2, "report": 0.3}
LEAST_ROWS = 10  # of each private class


@dataclass(frozen=True)
class Report:
    """`risk` is balanced accuracy minus 1/K, on rows that neither trained nor chose the `adversary`.

    `floor` is the risk from the true main label alone, or None without one. `adversaries` has each one's risk
    on the choosing and on the reporting rows.
    """

    risk: float
    interval: tuple[float, float]
    floor: float | None
    adversary: str
    adversaries: pd.DataFrame
    rows: int


def audit(
    embeddings: Any, private: Any, main: Any = None, *, subjects: Any = None, parts: Any = None, seed: int = 0
) -> Report:
    """Train three adversaries to infer `private` from `embeddings` [rows, d], and report the strongest.

    Rows are split at random to train, choose and report, with all rows of each of `subjects` on one side.
    `parts` fixes the split instead: "train", "choose" or "report" for each row.
    """
    x, seed = _embeddings(embeddings), whole("seed", seed, 0)
    labels, names = _codes(private, len(x), "private labels")
    people = None if subjects is None else _codes(subjects, len(x), "subjects")[0]
    mains = None if main is None else _codes(main, len(x), "main labels")[0]
    counts = np.bincount(labels)
    if len(names) < 2:
        raise InputError(f"Every private label is '{names[0]}'. An audit needs at least two classes.")
    if counts.min() < LEAST_ROWS:
        raise InputError(
            f"The private class '{names[counts.argmin()]}' has {counts.min()} row(s), and an audit needs "
            f"{LEAST_ROWS} of each. Add rows, or merge or drop rare classes."
        )
    train, choose, report = _checked_parts(
        _split(labels, people, seed) if parts is None else parts, labels, names, people
    )

    guesses = panel.guesses(x[train], labels[train], x, seed)
    table = pd.DataFrame(
        [(name, risk(g[choose], labels[choose]), risk(g[report], labels[report])) for name, g in guesses.items()],
        columns=["adversary", "choosing risk", "risk"],
    )
    best = table.loc[table["choosing risk"].idxmax()]
    interval = risk_interval(
        guesses[best.adversary][report], labels[report], None if people is None else people[report]
    )
    lowest = None if mains is None else floor(mains, labels, ~report, report)
    return Report(float(best.risk), interval, lowest, best.adversary, table, len(x))


def _array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)


def _embeddings(values: Any) -> np.ndarray:
    try:
        x = _array(values).astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(
            "The embeddings must be numbers, with as many in every row. Drop text and id columns."
        ) from None
    if x.ndim == 0 or x.size == 0:
        raise InputError("The embeddings are empty. Pass an array with one row for each label.")
    x = x.reshape(len(x), -1)
    if len(bad := np.flatnonzero(~np.isfinite(x).all(axis=1))):
        raise InputError(f"{len(bad)} embedding(s) hold NaN or infinity, first in row {bad[0]}. Drop or repair them.")
    return x


def _codes(values: Any, rows: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Labels of any type as numbers from 0, and the label that each number stands for."""
    values = _array(values)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"There are {rows} embeddings, but the {what} have shape {list(values.shape)}. Give one a row."
        )
    codes, names = pd.factorize(values.ravel())
    if (codes < 0).any():
        raise InputError(f"The {what} have a missing value in row {codes.argmin()}. Drop such rows.")
    return codes, names


def _split(labels: np.ndarray, people: np.ndarray | None, seed: int) -> np.ndarray:
    """Deal whole subjects out to the parts, class by class. A subject counts under its rarest class."""
    people = np.arange(len(labels)) if people is None else people
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    strata, part = np.full(people.max() + 1, len(rarity)), np.empty(people.max() + 1, dtype=int)
    np.minimum.at(strata, people, rarity[labels])
    rng = np.random.default_rng(seed)
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        part[members] = np.searchsorted(np.cumsum(list(PARTS.values())), (np.arange(len(members)) + 0.5) / len(members))
    return np.array(list(PARTS))[part[people]]


def _checked_parts(parts: Any, labels: np.ndarray, names: np.ndarray, people: np.ndarray | None) -> list[np.ndarray]:
    parts = np.asarray(parts)
    if parts.shape != labels.shape or not np.isin(parts, list(PARTS)).all():
        raise InputError("parts must give 'train', 'choose' or 'report' for each row.")
    if people is not None and pd.Series(parts).groupby(people).nunique().max() > 1:
        raise InputError("parts puts one subject's rows on two sides. Keep them together, or leave parts out.")
    for part in PARTS:
        counts = np.bincount(labels[parts == part], minlength=len(names))
        if counts.min() < 2:
            raise InputError(
                f"The private class '{names[counts.argmin()]}' has {counts.min()} row(s) to {part} on, and needs 2. "
                "Add rows or subjects of it, or merge or drop rare classes."
            )
    return [parts == part for part in PARTS]
