"""Read the embedding and the labels from someone's own files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode

import numpy as np

from privtune.checks import whole
from privtune.data.files.columns import INDEX, Column, Table, explained, listed, simplified
from privtune.data.files.finding import check_nothing_is_overlooked, choose, named_as_id
from privtune.data.files.labels import Label, has, keys, matched, named
from privtune.data.files.numbers import MISSING
from privtune.data.files.tables import read_table
from privtune.errors import InputError

__all__ = ["MAX_MEGABYTES", "Embeddings", "explained", "listed", "read_embeddings"]

MAX_MEGABYTES = 500


@dataclass(frozen=True)
class Embeddings:
    """`x` [rows, d] comes from `columns`. `left_out` gives the reason for each other column that is not a label.

    `attributes` has the labels of every private column, and `private` those of the first.
    """

    x: np.ndarray
    private: np.ndarray
    main: np.ndarray | None
    subjects: np.ndarray | None
    columns: list[str]
    left_out: dict[str, str]
    attributes: dict[str, np.ndarray] = field(default_factory=dict)


def read_embeddings(
    path: str | Path,
    private: str | Sequence[str],
    main: str | None = None,
    subjects: str | None = None,
    *,
    columns: Sequence[str] = (),
    megabytes: int = MAX_MEGABYTES,
    labels: str | Path | None = None,
    key: str | None = None,
    missing: Collection[str] = MISSING,
) -> Embeddings:
    """Read the named label columns, and as the embedding the `columns` (names or globs), or else the likely ones.

    Labels are sought in the file `labels` first, whose rows are matched by the column `key`, or else in order.
    """
    given, missing = [private] if isinstance(private, str) else private, [mark.strip().casefold() for mark in missing]
    others = [name for name in (main, subjects) if name is not None]
    known = [*given, *(part for name in given for part in name.split(",")), *others, *([key] if key else [])]
    paths = [Path(each).expanduser() for each in (path, labels) if each is not None]
    tables = [read_table(each, known, whole("--max-mb", megabytes)) for each in paths]
    secrets = [
        part.strip()
        for name in given
        for part in ([name] if any(has(table, name) for table in tables) else name.split(","))
    ]
    found = _labels(tables, secrets, others, key)
    table, used = tables[0], [label.column for label in found.values()]
    if table.mapped is None:
        hidden = {simplified(name) for name in (*found, key) if name}
        rest = [column for column in table.columns if column not in used and simplified(column.name) not in hidden]
        first = found[secrets[0]]
        x, names, left_out = _matrix(table, rest, _count(table, rest, first), columns, missing)
    elif columns:
        raise InputError(f"{table.path} is one array, all of which is the embedding. Leave --columns out.")
    else:
        x, left_out = table.mapped, {}
        names = [f"{table.path.stem}[{index}]" for index in range(int(np.prod(x.shape[1:])))]
    read = {name: label.read(len(x), missing) for name, label in found.items()}
    task, people = (None if name is None else read[name] for name in (main, subjects))
    return Embeddings(x, read[secrets[0]], task, people, names, left_out, {name: read[name] for name in secrets})


def _labels(tables: list[Table], secrets: list[str], others: list[str], key: str | None) -> dict[str, Label]:
    table, second = tables[0], tables[-1]
    if key and table is second:
        raise InputError("--key matches the rows of two files. Give the second with --labels.")
    found = {}
    for name in secrets + others:
        source = table if has(table, name) and not has(second, name) else second
        # The one array of a .npy file has no name of its own.
        unnamed = source is not table and source.path.suffix.lower() == ".npy" and len(source.columns) == 1
        found[name] = Label(source, source.columns[0] if unnamed and name == secrets[0] else named(source, name))
    for secret in secrets:
        if sum(found[name].column is found[secret].column for name in secrets + others) > 1:
            raise InputError(f"'{secret}' is given as a private column and as another. Name different columns.")
    if key:
        rows = matched(table, second, key, [label.column for label in found.values() if label.table is second])
        return {
            name: Label(second, each.column, rows) if each.table is second else each for name, each in found.items()
        }
    for column in table.columns if table is not second else []:
        is_shared_id = named_as_id(column) and column.name and has(second, column.name)
        if is_shared_id and not keys(column).equals(keys(named(second, column.name))):
            raise InputError(
                f"'{column.name}' differs row by row between {table.path} and {second.path}. Match them with --key "
                f"'{column.name}', or rename it in one of them to pair the rows in order."
            )
    return found


def _count(table: Table, columns: list[Column], label: Label) -> int:
    """The number of embeddings. The arrays of one file may differ in length."""
    if label.rows is not None:
        return len(label.rows)
    lengths = [len(column.values) for column in columns]
    wanted = len(label.column.values)
    return wanted if label.table is table or wanted in lengths else mode(lengths or [0])


def _matrix(
    table: Table, columns: list[Column], rows: int, patterns: Sequence[str], missing: list[str]
) -> tuple[np.ndarray, list[str], dict[str, str]]:
    """The embedding, its columns' names, and why each other column was left out."""
    numbers, reasons = choose(table, columns, rows, patterns)
    left_out = {name: why for name, why in table.unread.items() if why != INDEX}
    taken = {column.vector for column in numbers}
    left_out |= {c.vector if c.vector and c.vector not in taken else c.name: why for c, why in reasons.items()}
    if not numbers:
        raise InputError(
            f"{table.path} has no column to take as the embedding ({explained(left_out) or 'it has only labels'}). "
            "Save the embedding as numbers, or name its columns with --columns."
        )
    if not patterns:
        check_nothing_is_overlooked(table, list(numbers), reasons)
    x = np.stack(list(numbers.values()), axis=1)
    marks = [float(mark) for mark in missing if mark.lstrip("-").replace(".", "", 1).isdecimal()]
    if len(bad := np.argwhere(~np.isfinite(x) | np.isin(x, marks))):
        row, column = bad[0][0], list(numbers)[bad[0][1]]
        cell = str(column.values[row])
        absent = cell.casefold() in MISSING or x[tuple(bad[0])] in marks
        fault = "a missing value" if absent else f"'{cell[:40]}', which is not a finite number"
        raise InputError(
            f"{table.where(row)}: column '{column.name}' has {fault}. Repair or drop the {len(set(bad[:, 0]))} "
            "row(s) with such values, or name other columns with --columns."
        )
    return x, [column.name for column in numbers], left_out
