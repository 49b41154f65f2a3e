"""Open someone's own table as named columns, whatever its format, within a size limit and without unpickling."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from privtune.data.files.arrays import read_npy, read_npz, read_safetensors
from privtune.data.files.columns import (
    INDEX,
    MAX_COLUMNS,
    OPAQUE,
    PICKLED,
    SAVE_AS,
    TEXT,
    Column,
    Limit,
    Table,
    simplified,
)
from privtune.data.files.text import DELIMITERS, TOP_LINES, opened, read_lines, read_rows, readings
from privtune.data.files.vectors import entries, is_list, series, text_columns
from privtune.errors import InputError

__all__ = ["INDEX", "MAX_COLUMNS", "PICKLED", "TEXT", "Column", "Table", "read_table", "simplified"]

_OTHER_FORMATS = {
    b"\x80": "a pickle, which can run code and is never opened",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "a Feather file",
}


def read_table(path: Path, known: str | Sequence[str], megabytes: int) -> Table:
    """The file's columns, whatever its name ends in. `known` are its labels, by which a header is told from a title."""
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'not there'}. Check the path.")
    limit, names = Limit(path, megabytes), set(map(simplified, [known] if isinstance(known, str) else known))
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"\x93NUMPY"):
        return read_npy(path, limit)
    limit.check(path.stat().st_size)
    if start[4:] == b"\0\0\0\0{":  # the length of a JSON header, and its first byte
        return read_safetensors(path, limit)
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}. {SAVE_AS}")
    if start.startswith(b"PAR1\x15"):
        return _parquet(path, names, limit)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return read_npz(path, limit)
    counts = np.zeros(len(DELIMITERS), int)
    with opened(path) as raw:
        while chunk := raw.read(2**20):
            counts += [chunk.count(mark.encode()) for mark in DELIMITERS]
            limit.check(raw.tell(), counts.max())
    is_json = re.match(r'\s*(\[\s*)?(\{\s*"|\[\s*-?\d+[.,])', "".join(islice(read_lines(path), 5)))
    return (_json if is_json else _text)(path, names, limit)


def _text(path: Path, known: set[str], limit: Limit) -> Table:
    first = _header(path, known)
    rows = read_rows(read_lines(path), lambda cells: cells == first, str(path))
    header = first[: max(index for index, name in enumerate(first) if name) + 1]
    if _is_data(header) and not known & set(map(simplified, header)):
        header = [f"column {number}" for number in range(1, len(header) + 1)]
    width, lines, blocks = len(header), [], []
    body = ((line, cells) for line, cells in rows if cells[:width] != header)  # which joined files repeat
    while block := list(islice(body, 1 + 2**18 // width)):
        lines += [line for line, _ in block]
        limit.check(values=len(lines) * width, columns=width)
        for line, cells in block:
            if any(cells[width + 1 :]) or len(cells) < width:
                raise _ragged(path, line, len(cells), width)
        blocks.append(pa.array([cell for _, cells in block for cell in [*cells, ""][: width + 1]], pa.large_string()))
    if not lines:
        raise InputError(f"{path} has a header and no rows. Save it again with its rows.")
    cells = pa.concat_arrays(blocks)
    *values, extra = (
        pd.Series(cells.take(np.arange(start, len(cells), width + 1)), dtype=TEXT) for start in range(width + 1)
    )
    header[0] = header[0].removeprefix("# ")  # as numpy.savetxt writes it
    if extra.ne("").all() and values[0].is_unique and not values[0].str.contains(r"\d[.,]\d").any():
        header, values = ["", *header], [*values, extra]  # R writes row names with no heading
    elif extra.ne("").any():
        raise _ragged(path, lines[extra.ne("").argmax()], width + 1, width)
    table = Table(path, [], lines=lines)
    for name, column in zip(header, values, strict=True):
        _add_text(table, name, column, known, limit)
    return table


def _header(path: Path, known: set[str]) -> list[str]:
    """The first of the widest rows near the top: among those with a `known` name, or else of the usual width."""
    seen = list(readings(islice(read_lines(path), TOP_LINES)))
    if not any(any(cells) for *_, cells in seen):
        raise InputError(f"{path} is empty. {SAVE_AS}")
    if any("\0" in cell for *_, cells in seen for cell in cells):
        raise InputError(f"{path} is neither text nor a format that is read. {SAVE_AS}")
    if not (named := [cells for *_, cells in seen if known & set(map(simplified, cells))]):
        # A comma may also mark decimals, so it loses a tie.
        widths = Counter((mark, len(cells)) for _, mark, cells in seen if any(cells[1:]))
        usual = max(widths, key=lambda each: (widths[each], each[0] != ","), default=(",", 1))
        named = [cells for _, mark, cells in seen if mark == usual[0] and any(cells)]
        named = [cells for cells in named if len(cells) <= usual[1]]
    return max(named, key=lambda cells: max((i for i, cell in enumerate(cells) if cell), default=-1))


def _is_data(cells: list[str]) -> bool:
    """Whether a first row is numbers, with a fraction among them, so that the file has no header."""
    row = " ".join(cells)
    return bool(re.fullmatch(r"[-+\d\s.,eE]+", row) and re.search(r"\d[.,]\d", row))


def _add_text(table: Table, name: str, values: pd.Series, known: set[str], limit: Limit) -> None:
    """A label such as (20, 30] is no vector."""
    is_label = simplified(name) in known
    table.columns.extend([Column(name, values.fillna(""))] if is_label else text_columns(table, name, values, limit))


def _json(path: Path, known: set[str], limit: Limit) -> Table:
    """An object a line, or one array of them. Each value becomes the text that a CSV file would hold."""
    decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).raw_decode
    text, rows, lines, line, last = "".join(read_lines(path)), [], [], 1, 0
    place = opening.end() if (opening := re.match(r"\s*\[(?=\s*[{\[])", text)) else 0
    while start := re.compile(r"[^\s,\]]").search(text, place):
        line, last = line + text.count("\n", last, start.start()), start.start()
        try:
            entry, place = decode(text, last)
        except (ValueError, RecursionError):
            raise InputError(f"{path}, line {line}: not a whole JSON object. Repair or delete it.") from None
        rows.append(dict(_fields(entry if isinstance(entry, dict) else {"vector": entry})))
        lines.append(line)
    if opening and not text.rstrip().endswith("]"):
        raise InputError(f"{path} is cut short: its array is not closed. Save it again.")
    table, names = Table(path, [], lines=lines), dict.fromkeys(name for row in rows for name in row)
    limit.check(values=len(rows) * len(names), columns=len(names))
    for name in names:
        _add_text(table, name, pd.Series([row.get(name, "") for row in rows], dtype=TEXT), known, limit)
    return table


def _fields(entry: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield prefix + key, "" if value is None else str(value).replace("'", "" if isinstance(value, list) else "'")


def _ragged(path: Path, line: int, cells: int, width: int) -> InputError:
    return InputError(
        f"{path}, line {line}: {cells} value(s) under {width} headings. Repair or delete the line, and put quotes "
        "round any value that holds the delimiter."
    )


def _parquet(path: Path, known: set[str], limit: Limit) -> Table:
    try:
        with ParquetFile(path) as file:
            content = pa.Table.from_batches(list(_batches(file, limit)))
            indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None
    table = Table(path, [])
    for name, values in zip(content.column_names, content.columns, strict=True):
        try:
            if is_list(values.type) and pc.list_value_length(values).unique().to_pylist() != [1]:
                table.columns.extend(entries(table, name, values, limit))
            elif (cells := series(pc.list_flatten(values) if is_list(values.type) else values)).dtype == TEXT:
                _add_text(table, name, cells, known, limit)
            else:
                table.columns.append(Column(name, cells))
        except pa.ArrowException:
            table.unread[name] = OPAQUE
    table.unread.update({name: INDEX for name in indices if isinstance(name, str)})
    return table


def _batches(file: ParquetFile, limit: Limit) -> Iterator[pa.RecordBatch]:
    """A repeated value is stored once, so a small file can unpack to any size. Stop before it does."""
    if not file.metadata.num_rows:
        raise InputError(f"{limit.path} has no rows. Save it again with its rows.")
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    limit.check(sum(chunk.total_uncompressed_size for chunk in chunks), sum(chunk.num_values for chunk in chunks))
    # No text is longer than the chunk that stores it, which bounds what one batch can take.
    texts = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.physical_type.endswith("BYTE_ARRAY"))
    size = 0
    for batch in file.iter_batches(min(2**16, max(1, limit.megabytes * 10**6 // (1 + texts)))):
        plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else getattr(c, "storage", c) for c in batch]
        limit.check(size := size + sum(column.nbytes for column in plain))
        yield pa.RecordBatch.from_arrays(plain, batch.schema.names)
