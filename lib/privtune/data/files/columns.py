"""What every format of a user's table is read into: named columns, within a size limit."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from privtune.errors import InputError

TEXT = pd.StringDtype("pyarrow")
MAX_COLUMNS = 100_000
SAVE_AS = "Save the embeddings as CSV, TSV, JSON Lines, Parquet, NPY, NPZ or safetensors."
# Why a column is left out.
PICKLED, INDEX, OPAQUE = "pickled objects", "an index or id", "neither numbers nor text"
UNEVEN_FRACTIONS, UNEVEN_INTEGERS = "vectors of different lengths", "whole numbers in lists of different lengths"


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers or `TEXT`, one a row. Each entry of a column of vectors is a column, and `vector` is their name."""

    name: str
    values: pd.Series
    vector: str | None = None


@dataclass(frozen=True)
class Table:
    """`unread` says why each remaining column or array was not read. `lines` has each row's line in a text file.

    `mapped` is the matrix of a .npy file, which stays on disk.
    """

    path: Path
    columns: list[Column]
    unread: dict[str, str] = field(default_factory=dict)
    lines: Sequence[int] | None = None
    mapped: np.ndarray | None = None

    def where(self, row: int) -> str:
        return f"{self.path}, " + (f"line {self.lines[row]}" if self.lines else f"row {row} (counting from 0)")


@dataclass(frozen=True)
class Limit:
    path: Path
    megabytes: int

    def check(self, size: int = 0, values: int = 0, columns: int = 0) -> None:
        if columns > MAX_COLUMNS:
            raise InputError(
                f"{self.path} has {columns:,} values a row, and the limit is {MAX_COLUMNS:,}. Check that each row is "
                "one example, or reduce the embedding's size."
            )
        if max(size, 8 * values) > self.megabytes * 10**6:
            raise InputError(
                f"{self.path} is past the limit of {self.megabytes:,} MB, on disk, unpacked, or at 8 bytes a value. "
                "Save the embeddings as .npy, which has no limit, or raise --max-mb."
            )


def simplified(name: str) -> str:
    """A name in any script without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def listed(names: Sequence[str]) -> str:
    """Names for a message, shortened if there are many."""
    shown = [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", name)[:40] or "(unnamed)" for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:5], "...", *shown[-5:]])


def explained(left_out: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(name)
    return "; ".join(f"{listed(names)}: {reason}" for reason, names in by_reason.items())
