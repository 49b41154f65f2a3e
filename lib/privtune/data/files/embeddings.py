"""Find the embedding and the labels among the columns of someone's own file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from privtune.checks import whole
from privtune.data.files.numbers import MISSING, decimal_mark, to_numbers
from privtune.data.files.tables import INDEX, PICKLED, TEXT, Column, Table, read_table, simplified
from privtune.errors import InputError

MAX_MEGABYTES = 500
_ID_WORDS = {"id", "ids", "idx", "index", "indices", "uid", "uuid", "rowid", "rownames", "unnamed"}
_ID_NAMES = {"", "#", "row", "rownumber", "no", "nr", "number", "key", "level0", "userid", "subject", "subjects"}


@dataclass(frozen=True)
class Embeddings:
    """`x` [rows, d] comes from `columns`. `left_out` gives the reason for each other column that is not a label."""

    x: np.ndarray
    private: np.ndarray
    main: np.ndarray | None
    subjects: np.ndarray | None
    columns: list[str]
    left_out: dict[str, str]


def read_embeddings(
    path: str | Path,
    private: str,
    main: str | None = None,
    subjects: str | None = None,
    *,
    columns: Sequence[str] = (),
    megabytes: int = MAX_MEGABYTES,
) -> Embeddings:
    """Read the named label columns, and as the embedding the `columns` (names or globs), or else the likely ones."""
    table = read_table(Path(path).expanduser(), private, whole("--max-mb", megabytes))
    secret = _named(table, private)
    task, people = (None if name is None else _named(table, name) for name in (main, subjects))
    if secret is task or secret is people:
        raise InputError(f"'{secret.name}' is given as the private column and as another. Name different columns.")
    rows, others = len(secret.values), [c for c in table.columns if c not in (secret, task, people)]
    numbers, reasons = _choose(table, others, rows, columns)
    left_out = {name: why for name, why in table.unread.items() if why != INDEX}
    taken = {column.vector for column in numbers}
    left_out |= {c.vector if c.vector and c.vector not in taken else c.name: why for c, why in reasons.items()}
    if not numbers:
        raise InputError(
            f"{table.path} has no column to take as the embedding ({explained(left_out) or 'it has only labels'}). "
            "Save the embedding as numbers beside the labels, or name its columns with --columns."
        )
    x = np.stack(list(numbers.values()), axis=1)
    if len(bad := np.argwhere(~np.isfinite(x))):
        row, column = bad[0][0], list(numbers)[bad[0][1]]
        cell = str(column.values[row])
        fault = "a missing value" if cell.casefold() in MISSING else f"'{cell[:40]}', which is not a finite number"
        raise InputError(
            f"{table.where(row)}: column '{column.name}' has {fault}. Repair or drop the {len(set(bad[:, 0]))} "
            "row(s) with such values, or name other columns with --columns."
        )
    return Embeddings(
        x,
        _labels(table, secret, rows),
        _labels(table, task, rows) if task else None,
        _labels(table, people, rows) if people else None,
        [column.name for column in numbers],
        left_out,
    )


def listed(names: Sequence[str]) -> str:
    """Names for a message, shortened if there are many."""
    shown = [re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", name)[:40] or "(unnamed)" for name in names]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:5], "...", *shown[-5:]])


def explained(left_out: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(name)
    return "; ".join(f"{listed(names)}: {reason}" for reason, names in by_reason.items())


def _named(table: Table, name: str) -> Column:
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
        f"{table.path} has no column '{name}'. It has: {listed(names)}. Name one of them, or add a header row."
    )


def _choose(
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
        elif column.name in table.unread or (_named_as_id(column) and column.name not in patterns):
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
                reasons[column] = INDEX if numeric else "no numbers"
                del numbers[column]
    if not patterns:
        likely = _likely(table, {name: [c for c in each if c in numbers] for name, each in series.items()}, numbers)
        reasons |= {column: "not in the embedding's series" for column in numbers if column not in likely}
    return {column: values for column, values in numbers.items() if column not in reasons}, reasons


def _likely(table: Table, series: dict[str, list[Column]], numbers: dict[Column, np.ndarray]) -> set[Column]:
    """The one vector, or the one series if it is most of the numbers, or else all of them."""
    several = {name: members for name, members in series.items() if len(members) > 1}
    # Beside fractions, whole numbers are labels or tokens.
    found = {name: each for name, each in several.items() if not all(_is_whole(numbers[c]) for c in each)} or several
    if len(found) > 1:
        raise InputError(
            f"{table.path} has several series of numbers that could be the embedding: {listed(list(found))}. "
            f"Choose with --columns '{next(iter(found))}', or take them all with --columns '*'."
        )
    best = next(iter(found.values()), [])
    return set(best if best and (best[0].vector or 2 * len(best) > len(numbers)) else numbers)


def _matches(column: Column, pattern: str) -> bool:
    names = (column.name, column.vector or column.name)
    return any(name == pattern or fnmatchcase(name.casefold(), pattern.casefold()) for name in names)


def _named_as_id(column: Column) -> bool:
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


def _labels(table: Table, column: Column, rows: int) -> np.ndarray:
    """Labels as text, the same whatever their case and spacing, and whether 1 was written as 1.0."""
    if len(column.values) != rows:
        raise InputError(
            f"{table.path} has {len(column.values):,} of '{column.name}' for {rows:,} rows. Give one a row."
        )
    codes, written = pd.factorize(column.values, use_na_sentinel=False)
    spaced = (" ".join(unicodedata.normalize("NFKC", str(label)).casefold().split()) for label in written)
    labels = np.array([re.sub(r"^([-+]?\d+)[.,]0+(e\+?0+)?$", r"\1", label) for label in spaced], object)[codes]
    if (missing := pd.Series(labels).isin(MISSING)).any():
        raise InputError(
            f"{table.where(missing.argmax())}: column '{column.name}' has a missing value "
            f"('{labels[missing.argmax()]}'). Drop the {missing.sum()} row(s) with one, or give them a class name."
        )
    return labels
