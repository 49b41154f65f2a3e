"""Tell the embedding from the other columns of someone's own file, or stop where that would be a guess."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from privtune.data.files.columns import (
    INDEX,
    OPAQUE,
    PICKLED,
    TEXT,
    UNEVEN_FRACTIONS,
    UNEVEN_INTEGERS,
    Column,
    Table,
    listed,
    simplified,
)
from privtune.data.files.numbers import MISSING, decimal_mark, to_numbers
from privtune.errors import InputError

NO_NUMBERS = "no numbers"
_ID_WORDS = {"id", "ids", "idx", "index", "indices", "uid", "uuid", "rowid", "rownames", "unnamed"}
_ID_NAMES = {"", "#", "row", "rownumber", "no", "nr", "number", "key", "level0", "userid", "subject", "subjects"}
_TOKENS = re.compile(r"ids|mask|token|label|hot", re.IGNORECASE)
_EMBEDDING = re.compile(r"(?<![a-z])(embs?|embed\w*|vec(tor)?s?|feat(ure)?s?|latents?|repr\w*|encodings?)(?![a-z])")
_WIDE = 16


def choose(
    table: Table, columns: list[Column], rows: int, patterns: Sequence[str]
) -> tuple[dict[Column, np.ndarray], dict[Column, str]]:
    """The embedding's columns as numbers, and the reason for leaving out each of the others."""
    for pattern in patterns:
        if not any(_matches(column, pattern) for column in columns):
            names = list(dict.fromkeys(column.vector or column.name for column in columns))
            raise InputError(f"--columns '{pattern}' matches nothing. Besides the labels there are: {listed(names)}.")
    reasons = {}
    for column in columns:
        if patterns and not any(_matches(column, pattern) for pattern in patterns):
            reasons[column] = "not in --columns"
        elif len(column.values) != rows:
            reasons[column] = f"{len(column.values):,} rows for {rows:,} labels"
        elif column.name in table.unread or (named_as_id(column) and column.name not in patterns):
            reasons[column] = INDEX
    columns = [column for column in columns if column not in reasons]
    mark = decimal_mark((c.values for c in columns if c.values.dtype == TEXT), str(table.path))
    numbers = {c: to_numbers(c.values, mark) if c.values.dtype == TEXT else c.values.to_numpy(float) for c in columns}

    series = defaultdict(list)  # e0, e1, ... or the entries of one vector
    for index, column in enumerate(columns):
        pattern, numbered = re.subn(r"\d+", "*", column.name.casefold())
        series[column.vector or (pattern if numbered else str(index))].append(column)
    for members in series.values():
        # A series stands or falls as one, so that a spoilt column in it is reported and not dropped.
        numeric = any(_holds_numbers(column, numbers[column]) for column in members)
        quantised = len(members) > 1 and all(_is_whole(numbers[column]) for column in members)
        for column in [column for column in members if column.name not in patterns]:
            if not numeric or _counts_rows(numbers[column], gaps=not quantised):
                reasons[column] = INDEX if numeric else NO_NUMBERS
                del numbers[column]
    if not patterns:
        likely = _likely(table, {name: [c for c in each if c in numbers] for name, each in series.items()}, numbers)
        reasons |= {column: "not in the embedding's series" for column in numbers if column not in likely}
    return {column: values for column, values in numbers.items() if column not in reasons}, reasons


def _likely(table: Table, series: dict[str, list[Column]], numbers: dict[Column, np.ndarray]) -> set[Column]:
    """The one vector, or the one series if it is most of the numbers, or else all of them."""
    several = {name: members for name, members in series.items() if len(members) > 1}
    # Beside fractions, whole numbers are labels or tokens, but more of them may be a quantised embedding.
    fractions = {name for name, each in several.items() if not all(_is_whole(numbers[c]) for c in each)}
    widest = max((len(several[name]) for name in fractions), default=0)
    found = {
        name: each
        for name, each in several.items()
        if name in fractions or not widest or (len(each) > widest and not _TOKENS.search(name))
    }
    if len(found) > 1:
        raise InputError(
            f"{table.path} has several series of numbers that could be the embedding: {listed(list(found))}. "
            f"Choose with --columns '{next(iter(found))}', or take them all with --columns '*'."
        )
    best = next(iter(found.values()), [])
    if best and best[0].vector and 2 * len(best) < len(numbers) and not _is_convincing(best):
        raise InputError(
            f"{table.path} has a short vector, '{best[0].vector}', and more numbers beside it. Name the embedding "
            "with --columns, or take them all with --columns '*'."
        )
    return set(best if best and (best[0].vector or 2 * len(best) > len(numbers)) else numbers)


def _matches(column: Column, pattern: str) -> bool:
    names = (column.name, column.vector or column.name)
    return any(name == pattern or fnmatchcase(name.casefold(), pattern.casefold()) for name in names)


def named_as_id(column: Column) -> bool:
    if column.vector:
        return False
    if simplified(column.name) in _ID_NAMES or column.name.startswith("__index"):
        return True
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).lower())
    # id_emb_3 is an entry of an identity embedding, and not an id.
    return bool(_ID_WORDS.intersection(words[-1:] if re.search(r"\d", column.name) else words))


def _holds_numbers(column: Column, numbers: np.ndarray) -> bool:
    filled = (~column.values.str.lower().isin(MISSING)).sum() if column.values.dtype == TEXT else 0
    return bool(2 * np.isfinite(numbers).sum() > filled)


def _is_whole(numbers: np.ndarray) -> bool:
    return bool((numbers == numbers.round()).all())


def _counts_rows(numbers: np.ndarray, gaps: bool) -> bool:
    """Whether every row has a whole number of its own, and they follow each other unless `gaps` are allowed."""
    distinct = _is_whole(numbers) and len(np.unique(numbers)) == len(numbers) > 2
    return distinct and (gaps or np.ptp(numbers) == len(numbers) - 1)


def check_nothing_is_overlooked(table: Table, taken: list[Column], reasons: dict[Column, str]) -> None:
    """Stop if something that could not be read may be the embedding, as auditing the rest would clear it."""
    doubts = {}  # why each was not read, and whether it looks like an embedding or only might be one
    for name, why in table.unread.items():
        if why in (PICKLED, OPAQUE, UNEVEN_FRACTIONS, UNEVEN_INTEGERS):
            doubts[name] = why, why == UNEVEN_FRACTIONS or _named_as_embedding(name)
    for column, why in reasons.items():
        name = column.vector or column.name
        if name in doubts or named_as_id(column):
            continue
        if len(column.values) != len(taken[0].values):
            if column.vector or len(column.values) > len(taken[0].values):
                doubts[name] = why, _named_as_embedding(name)
        elif column.values.dtype == TEXT and why in (NO_NUMBERS, INDEX):
            cells = column.values.head(100)
            if _looks_encoded(cells):
                doubts[name] = f"'{cells.iloc[0][:40]}'", True
            elif _named_as_embedding(name) or (why == NO_NUMBERS and _is_numeric_text(cells)):
                varied = cells.nunique() > len(cells) / 2 and cells.str.contains(r"\d").mean() > 0.5
                doubts[name] = f"'{cells.iloc[0][:40]}'", varied and _named_as_embedding(name)
    for name, (why, likely) in doubts.items():
        if likely or not _is_convincing(taken):
            others = listed(list(dict.fromkeys(column.vector or column.name for column in taken)))
            raise InputError(
                f"{table.path}: '{name}' could not be read as numbers ({why}), and may be the embedding. Save it as a "
                f"list of numbers in each row. If the embedding is {others}, say so with --columns."
            )


def _named_as_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _is_convincing(columns: list[Column]) -> bool:
    """Whether these are many, or are named as an embedding's columns are."""
    names = [column.vector or column.name for column in columns]
    usual = all(_named_as_embedding(name) or re.fullmatch(r"(?i)([ehvxz]|dim)?_?\d*", name) for name in names)
    return len(columns) >= _WIDE or (len(columns) > 2 and usual)


def _looks_encoded(cells: pd.Series) -> bool:
    """Whether most cells are full of fractions, or are bytes, base64 or hexadecimal longer than a hash."""
    fractions = (cells.str.count(r"\d[.,]\d") >= 3) & (cells.str.count(r"\d") > 0.3 * cells.str.len())
    dotted = cells.str.fullmatch(r"[\d.]+")  # an address or a version
    packed = cells.str.fullmatch(r"""[\w+/=\\-]{65,}|b['"].{16,}""")
    return bool(((fractions & ~dotted) | packed).mean() > 0.5)


def _is_numeric_text(cells: pd.Series) -> bool:
    """Whether most cells hold one fraction among other marks, or more numbers than a date does, and are no UUID."""
    numeric = (cells.str.count(r"\d+") > 8) | cells.str.fullmatch(r"\D*\d+[.,]\d+\D*")
    return bool(numeric.mean() > 0.5 and not cells.str.fullmatch(r"[\w-]{36}").all())
