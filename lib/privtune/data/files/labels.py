"""A user's label columns, from beside the embeddings or from a second file."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from privtune.data.files.columns import PICKLED, TEXT, Column, Table, listed, simplified
from privtune.errors import InputError

_WHOLE = re.compile(r"^([-+]?\d+)(?:[.,]0+(?:e\+?0+)?|e\+0+)$", re.IGNORECASE)  # 1.0, 1,00 or 1E+00


@dataclass(frozen=True)
class Label:
    """`rows` gives each embedding's row in `table`, if they are not the same."""

    table: Table
    column: Column
    rows: np.ndarray | None = None

    def read(self, count: int, missing: Collection[str]) -> np.ndarray:
        """Labels as text, the same whatever their case and spacing, and whether 1 was written as 1.0."""
        values, name = self.column.values, self.column.name
        if self.rows is None and len(values) != count:
            raise InputError(
                f"{self.table.path} has {len(values):,} of '{name}' for {count:,} rows. Give one a row, under a "
                "heading, or match two files by --key."
            )
        codes, written = _written(values if self.rows is None else values.iloc[self.rows])
        labels = np.array([" ".join(label.casefold().split()) for label in written], object)
        if (absent := np.isin(labels, ["", *missing])[codes]).any():
            row, mark = int(absent.argmax()), written[codes[absent.argmax()]]
            raise InputError(
                f"{self.table.where(row if self.rows is None else self.rows[row])}: column '{name}' has a missing "
                f"value ('{mark}'). Drop the {absent.sum()} row(s) with one, or give them a class name."
                + (
                    f" If '{mark}' is a class, list the real marks with --missing, or give --missing ''."
                    if mark
                    else ""
                )
            )
        return labels[codes]


def _written(values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each row's number among the distinct values, and those as text."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    texts = ("" if pd.isna(each) else unicodedata.normalize("NFKC", str(each)).strip() for each in distinct)
    return codes, np.array([_WHOLE.sub(r"\1", text) for text in texts], object)


def keys(column: Column) -> pd.Series:
    """Ids as text. Unlike labels, they keep their case."""
    codes, written = _written(column.values)
    return pd.Series(written[codes], dtype=TEXT)


def matched(table: Table, second: Table, key: str, wanted: list[Column]) -> np.ndarray:
    """For each row of `table`, the row of `second` with its `key`. The `wanted` columns must agree among repeats."""
    ours, theirs = keys(named(table, key)), keys(named(second, key))
    for column in wanted:
        pairs = pd.DataFrame({"key": theirs, "label": keys(column).str.casefold()})[theirs.isin(ours)].drop_duplicates()
        if len(clashes := pairs[pairs.key.duplicated()]):
            raise InputError(
                f"{second.where(clashes.index[0])}: the {key} '{clashes.key.iloc[0]}' comes again with another "
                f"'{column.name}'. Keep one row for each."
            )
    first = theirs[theirs != ""].drop_duplicates()
    if (lost := (places := pd.Index(first).get_indexer(ours)) < 0).any():
        raise InputError(
            f"{table.where(lost.argmax())}: the {key} '{ours[lost.argmax()]}' is not in {second.path}. Add labels for "
            f"the {lost.sum():,} such row(s), or drop them."
        )
    return first.index.to_numpy()[places]


def has(table: Table, name: str) -> bool:
    return any(simplified(column.name) == simplified(name) for column in table.columns)


def named(table: Table, name: str) -> Column:
    found = [c for c in table.columns if c.name == name]
    found = found or [c for c in table.columns if simplified(c.name) == simplified(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{table.path} has {len(found)} columns called '{name}'. Rename or delete all but one.")
    if any(simplified(other) == simplified(name) and why == PICKLED for other, why in table.unread.items()):
        raise InputError(
            f"'{name}' in {table.path} holds {PICKLED}, which can run code and are never opened. Save it with "
            "np.asarray(labels, dtype=str)."
        )
    if any(c.vector and simplified(c.vector) == simplified(name) for c in table.columns):
        raise InputError(
            f"'{name}' in {table.path} has several values a row. Save one label a row, such as the argmax."
        )
    names = [*dict.fromkeys(c.vector or c.name for c in table.columns), *table.unread]
    raise InputError(
        f"{table.path} has no column '{name}'. It has: {listed(names) or 'one array'}. Name one of them, "
        "add a header row, or give a file of labels with --labels."
    )
