"""Check what `audit` is given, and load as many rows of it as its memory allows."""

import mmap
from bisect import bisect_right
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from privtune.errors import InputError

MIB = 2**20
LEAST_ROWS = 10  # of each private class
_NOT_NUMBERS = "The embeddings must be numbers, with as many in every row. Drop text and id columns."


def check_indexes(inputs: dict[str, Any]) -> None:
    """Rows are paired by position, which is not what pandas objects of different indexes mean."""
    indexes = [(name, each.index) for name, each in inputs.items() if isinstance(each, pd.Series | pd.DataFrame)]
    for name, index in indexes[1:]:
        if len(index) == len(indexes[0][1]) and not index.equals(indexes[0][1]):
            raise InputError(
                f"The {indexes[0][0]} and the {name} have different pandas indexes, so their rows may not belong "
                "together. Align them with .loc[other.index], or pass .to_numpy() to pair rows by position."
            )


def table_of(embeddings: Any) -> Any:
    """The embeddings as something with a shape, without a copy of an array, a tensor or a frame."""
    if isinstance(embeddings, pd.Series) and embeddings.dtype == object:  # a vector in each cell
        embeddings = embeddings.tolist()
    if not isinstance(embeddings, Tensor | pd.DataFrame):
        try:
            embeddings = np.asarray(embeddings)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(_NOT_NUMBERS) from None
    if embeddings.ndim == 0 or 0 in embeddings.shape:
        raise InputError("The embeddings are empty, or not an array. Pass a dense array with one row for each label.")
    return embeddings


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    return np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)


def codes(values: Any, rows: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Labels of any type as numbers from 0, and the label that each number stands for."""
    values = as_array(values)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"There are {rows} embeddings, but the {what} have shape {list(values.shape)}. Give one a row."
        )
    numbers, names = pd.factorize(values.ravel())
    if (numbers < 0).any():
        raise InputError(f"The {what} have a missing value in row {numbers.argmin()}. Drop such rows.")
    return numbers, names


def private_codes(values: Any, rows: int, what: str) -> tuple[np.ndarray, np.ndarray]:
    labels, names = codes(values, rows, what)
    counts = np.bincount(labels)
    if len(names) < 2:
        raise InputError(f"All the {what} are '{names[0]}'. An audit needs at least two classes.")
    if counts.min() < LEAST_ROWS:
        raise InputError(
            f"Among the {what}, the class '{names[counts.argmin()]}' has {counts.min()} row(s), and an audit needs "
            f"{LEAST_ROWS} of each. Add rows, or merge or drop rare classes."
        )
    return labels, names


def _bytes_needed(rows: int, width: int, classes: int) -> int:
    """Copies of the values, square matrices, what each row and each direction hold for each class, and the rest."""
    rank = min(rows, width)
    return 32 * rows * width + 88 * rank**2 + rows * (400 + 120 * classes) + 800 * rank * classes + 48 * MIB


def sample(strata: np.ndarray, width: int, classes: int, memory: int | None, seed: int) -> np.ndarray:
    """The rows that fit in `memory`: all, or else an equal number of each stratum, which keeps small ones whole."""
    if memory is None or _bytes_needed(len(strata), width, classes) <= memory:
        return np.arange(len(strata))
    counts = np.bincount(strata)

    def needed(each: int) -> int:
        return _bytes_needed(int(counts.clip(max=each).sum()), width, classes) + 64 * len(strata)

    if (most := bisect_right(range(1, counts.max() + 1), memory, key=needed)) < LEAST_ROWS:
        raise InputError(
            f"Auditing {len(strata):,} rows of {width:,} values in {classes:,} classes takes at least "
            f"{needed(LEAST_ROWS) // MIB + 1:,} MiB, and the memory cap is {memory // MIB:,} MiB. Raise it: memory= "
            "is in bytes, and --memory in MiB."
        )
    order = np.random.default_rng(seed).permutation(len(strata))
    return np.sort(order[pd.Series(order).groupby(strata[order]).cumcount().to_numpy() < most])


def load(table: Any, rows: np.ndarray) -> np.ndarray:
    """A copy of these rows as [rows, d], made a few megabytes of the table at a time."""
    width = int(np.prod(table.shape[1:]))
    x = np.empty((len(rows), width), np.float32 if "float32" in str(getattr(table, "dtype", "")) else np.float64)
    for places in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows * width // 2**21)) + 1):
        block = table.iloc[rows[places]] if isinstance(table, pd.DataFrame) else table[rows[places]]
        try:
            x[places] = as_array(block).reshape(len(places), width)
        except (TypeError, ValueError):
            raise InputError(_NOT_NUMBERS) from None
        _release_pages(table)
    if len(bad := rows[~np.isfinite(x).all(axis=1)]):
        raise InputError(f"{len(bad)} embedding(s) hold NaN or infinity, first in row {bad[0]}. Drop or repair them.")
    return x


def _release_pages(table: Any) -> None:
    """The pages of a mapped file count as the process's memory until it hands them back."""
    while isinstance(base := getattr(table, "base", None), np.ndarray):
        table = base
    # Those of a copy-on-write map may hold the caller's changes.
    if isinstance(base, mmap.mmap) and getattr(table, "mode", "c") != "c" and hasattr(mmap, "MADV_DONTNEED"):
        base.madvise(mmap.MADV_DONTNEED)


def pull_in_extremes(x: np.ndarray) -> int:
    """Move rows that lie very far out towards the middle, in place, and count them. They would set every scale."""
    middle = np.median(x[:: 1 + len(x) // 2000], axis=0)
    distances = np.concatenate([np.abs(block - middle).max(axis=1) for block in np.array_split(x, 16)]).astype(float)
    usual = np.quantile(distances, 0.95, method="lower")
    far = np.flatnonzero((distances > 10 * usual) & (usual > 0))
    x[far] = middle + (x[far] - middle) * (2 * usual / distances[far, None])
    return len(far)
