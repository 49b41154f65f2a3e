"""Which rows of an audit train, choose and report, and which of them must stay together."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from privtune.errors import InputError

PARTS = {"train": 0.5, "choose": 0.2, "report": 0.3}
_COMMON = 1 / 25  # of the rows


def copies(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A number for each row, which the copies of one row share.

    Equal rows need not be copies. A coarse embedding gives many people one value, and keeping them together would
    hide what that value tells. So a common value is left alone, as are all if equal rows often differ in label.
    """
    values = pd.factorize(np.array([hashlib.sha1(row + 0.0).digest() for row in x], object))[0]
    sizes = np.bincount(values)[values]
    repeated = (sizes > 1) & (sizes <= max(_COMMON * len(x), 5))
    mixed = pd.Series(labels).groupby(values).transform("nunique").to_numpy() > 1
    if (np.bincount(labels, repeated & mixed) > 0.2 * np.bincount(labels, repeated) + 5).any():
        return np.arange(len(x))
    return pd.factorize(np.where(repeated, values, -1 - np.arange(len(x))))[0]


def split(labels: np.ndarray, people: np.ndarray, seed: int) -> np.ndarray:
    """Deal whole subjects out to the parts, class by class. A subject counts under its rarest class."""
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    strata, part = np.full(people.max() + 1, len(rarity)), np.empty(people.max() + 1, dtype=int)
    np.minimum.at(strata, people, rarity[labels])
    rng = np.random.default_rng(seed)
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        part[members] = np.searchsorted(np.cumsum(list(PARTS.values())), (np.arange(len(members)) + 0.5) / len(members))
    return np.array(list(PARTS))[part[people]]


def split_with_network(labels: np.ndarray, people: np.ndarray, seed: int) -> np.ndarray:
    """Half of the subjects to train a "network", and a `split` of the others to audit it."""
    parts = np.full(len(labels), "network")
    if (held := split(labels, people, seed) != "train").any():
        parts[held] = split(labels[held], pd.factorize(people[held])[0], seed)
    return parts


def checked(parts: Any, count: int, people: np.ndarray | None, names: Sequence[str] = tuple(PARTS)) -> np.ndarray:
    """Someone's own split, as an array."""
    parts = np.asarray(parts)
    if parts.shape != (count,) or not np.isin(parts, names).all():
        raise InputError(f"parts must give {', '.join(map(repr, names[:-1]))} or '{names[-1]}' for each row.")
    if people is not None and straddling(parts, people):
        raise InputError("parts puts one subject's rows on two sides. Keep them together, or leave parts out.")
    return parts


def straddling(parts: np.ndarray, people: np.ndarray) -> int:
    """The rows whose subject is on two sides."""
    return int((pd.Series(parts).groupby(people).transform("nunique") > 1).sum())


def masks(parts: np.ndarray, labels: np.ndarray, names: np.ndarray) -> list[np.ndarray]:
    for part in PARTS:
        counts = np.bincount(labels[parts == part], minlength=len(names))
        if counts.min() < 2:
            raise InputError(
                f"The private class '{names[counts.argmin()]}' has {counts.min()} row(s) to {part} on, and needs 2. "
                "Add rows or subjects of it, or merge or drop rare classes. Copies of a row count as one subject."
            )
    return [parts == part for part in PARTS]
