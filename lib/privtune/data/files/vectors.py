"""Columns that hold a whole vector in each cell, as a list or as printed text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from privtune.data.files.columns import TEXT, UNEVEN_FRACTIONS, UNEVEN_INTEGERS, Column, Limit, Table
from privtune.data.files.numbers import to_numbers
from privtune.errors import InputError

# What printing adds: keywords such as dtype=float32, calls such as np.float32(, brackets and quotes.
_WRAPPING = r""",\s*\w+=(\([^)]*\)|[^,)]*)|[A-Za-z_][\w.]*\(|[\[\](){}<>'"]"""
_NUMBERS = r"(?i)(?:[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|\.\.\.|nan|inf)(?:[\s,;|]+|$))+"
_SEPARATOR, _SEPARATOR_BUT_COMMA = r"[\s,;|]+", r",?[\s;|]+"


def text_columns(table: Table, name: str, values: pd.Series, limit: Limit) -> list[Column]:
    """The column itself, or its entries if its cells are vectors: [0.1, 0.2], {0.1,0.2}, 0.1 0.2 and the like."""
    values = values.fillna("")
    if not _holds_vectors(values.head(100)):
        return [Column(name, values)]
    if (cut := values.str.contains("...", regex=False)).any():
        raise InputError(
            f"{table.where(cut.argmax())}: the vector in '{name}' was shortened with '...' when it was saved. "
            "Save it as Parquet or NPZ, or call .tolist() on each vector first."
        )
    inside = _unwrapped(values)
    top = inside.head(100)
    decimal_commas = top.str.contains(r"\d,\d+,?[\s;|]").any() and not top.str.contains(".", regex=False).any()
    nested = values.head(100).str.contains(r"\],\s").any()  # [[1,2], [3,4]]
    separator, cells = _SEPARATOR_BUT_COMMA if decimal_commas and not nested else _SEPARATOR, pa.array(inside)
    limit.check(values=pc.sum(pc.count_substring_regex(cells, separator)).as_py())
    found = entries(table, name, pc.split_pattern_regex(cells, separator), limit)
    return [Column(name, found[0].values)] if len(found) == 1 else found


def _unwrapped(cells: pd.Series) -> pd.Series:
    return cells.str.replace(_WRAPPING, "", regex=True).str.strip(" \t\n,;")


def _holds_vectors(cells: pd.Series) -> bool:
    """Whether most cells are numbers and nothing else, though not one number such as 1,234.5 or (0.5)."""
    cells = cells[cells != ""]
    if not len(cells) or cells.str.fullmatch(r"[^\s,;|\[(]*").mean() >= 0.5:
        return False
    if cells.str.match(r"(?:\w+\()?\[[\s\[]*[-+]?\.?\d").mean() > 0.5:
        return True
    if not (numeric := _unwrapped(cells).str.fullmatch(_NUMBERS).to_numpy(bool)).mean() > 0.5:
        return False
    single = np.isfinite(to_numbers(cells, ".")) | np.isfinite(to_numbers(cells, ","))
    return bool((numeric & ~single).mean() > 0.5)


def entries(table: Table, name: str, vectors: pa.Array | pa.ChunkedArray, limit: Limit) -> list[Column]:
    rows = len(vectors)
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    odd = lengths != (usual := np.bincount(lengths).argmax())
    if odd.mean() > 0.2 or not usual:  # tags or tokens, or else an embedding with many bad rows
        table.unread[name] = _uneven(vectors)
        return []
    if odd.any():
        raise InputError(
            f"{table.where(int(odd.argmax()))}: '{name}' has {lengths[odd.argmax()]} value(s), and most rows have "
            f"{usual}. Repair or drop the row."
        )
    while is_list(vectors.type):
        vectors = pc.list_flatten(vectors)
    width = len(vectors) // rows
    if width * rows != len(vectors):
        raise InputError(f"{table.path}: the nested lists in '{name}' differ in size. Flatten them to one length.")
    limit.check(columns=width)
    flat = series(vectors)
    return [Column(f"{name}[{i}]", flat.iloc[i::width].reset_index(drop=True), name) for i in range(width)]


def _uneven(vectors: pa.Array | pa.ChunkedArray) -> str:
    while is_list(vectors.type):
        vectors = pc.list_flatten(vectors)
    numbers = pd.to_numeric(series(vectors[:1000]), errors="coerce").dropna()
    if 2 * len(numbers) <= min(len(vectors), 1000):
        return "lists of different lengths"
    return UNEVEN_FRACTIONS if (numbers % 1).any() else UNEVEN_INTEGERS


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def series(values: pa.Array | pa.ChunkedArray) -> pd.Series:
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        return pd.Series(values.to_numpy(zero_copy_only=False))
    return pd.Series(values.cast(pa.large_string()), dtype=TEXT).fillna("")
