"""Numbers as spreadsheets in any locale write them."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from privtune.errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "-", "\\n")
_SPACES = "[ '\u2019\u00a0\u202f\u2009]"
_PLAIN = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def decimal_mark(columns: Iterable[pd.Series], where: str) -> str:
    """A point or a comma: whichever more cells show. 1,234 shows neither, and 0,234 or 1,23 a comma."""
    sample = _tidied(
        pd.concat([pd.Series([], dtype="string[pyarrow]"), *(c.iloc[:: 1 + len(c) // 200] for c in columns)])
    )
    unclear = sample.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
    points, commas = ((_without_groups(sample, mark).str.fullmatch(_PLAIN) & ~unclear).sum() for mark in ".,")
    if points == commas and len(doubts := sample[unclear & sample.str.contains(",")]):
        raise InputError(
            f"{where}: the comma in '{doubts.iloc[0]}' may mark decimals or thousands. Save the numbers with a "
            "decimal point and no thousands separator."
        )
    return "," if commas > points else "."


def to_numbers(cells: pd.Series, mark: str) -> np.ndarray:
    """Each cell's number, or NaN if it holds none."""
    if mark == ".":
        try:
            return pa.array(cells).cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            pass
    plain = _without_groups(_tidied(cells), mark)
    return pa.array(plain.where(plain.str.fullmatch(_PLAIN), "nan")).cast(pa.float64()).to_numpy()


def _tidied(cells: pd.Series) -> pd.Series:
    """Without a spreadsheet's guard against conversion, and with any minus sign in front."""
    cells = cells.str.strip().str.replace(r"^'|^=\"|\"$", "", regex=True).str.replace("[\u2212\u2013]", "-", regex=True)
    return cells.str.replace(r"^\((.*)\)$", r"-\1", regex=True).str.replace(r"^(.+)-$", r"-\1", regex=True)


def _without_groups(cells: pd.Series, mark: str) -> pd.Series:
    """With no thousands separators, and a point for `mark`. A misplaced separator is left to spoil its cell."""
    separator = f"(?:{_SPACES}|[{'.' if mark == ',' else ','}])"
    grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}}(?:[{mark}]\d*)?")
    cells = cells.mask(grouped, cells.str.replace(separator, "", regex=True)) if grouped.any() else cells
    return cells if mark == "." else cells.str.replace(".", "?", regex=False).str.replace(",", ".", regex=False)
