"""Open someone's own CSV, TSV, Parquet or NPZ file as named columns, within a size limit and without unpickling."""

import math
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from privtune.data.files.text import DELIMITERS, TOP_LINES, opened, read_lines, read_rows, readings
from privtune.errors import InputError

TEXT = pd.StringDtype("pyarrow")
PICKLED, INDEX = "pickled objects", "an index or id"
MAX_COLUMNS = 100_000
_OTHER_FORMATS = {
    b"\x93NUMPY": "a single NumPy array, which has no labels",
    b"\x80": "a pickle, which can run code and is never opened",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"ARROW1": "a Feather file",
}
_SAVE_AS = "Save the embeddings and labels together as CSV, TSV, Parquet or NPZ."


@dataclass(frozen=True, eq=False)
class Column:
    """Numbers or `TEXT`, one a row. Each entry of a column of vectors is a column, and `vector` is their name."""

    name: str
    values: pd.Series
    vector: str | None = None


@dataclass(frozen=True)
class Table:
    """`unread` says why each remaining column or array was not read. `lines` has each row's line in a text file."""

    path: Path
    columns: list[Column]
    unread: dict[str, str] = field(default_factory=dict)
    lines: Sequence[int] | None = None

    def where(self, row: int) -> str:
        return f"{self.path}, " + (f"line {self.lines[row]}" if self.lines else f"row {row} (counting from 0)")


@dataclass(frozen=True)
class _Limit:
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
                "Audit a sample of its rows, or raise --max-mb."
            )


def simplified(name: str) -> str:
    """A name in any script without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def read_table(path: Path, known: str, megabytes: int) -> Table:
    """The file's columns, whatever its name ends in. `known` is one of them, by which a header is told from a title."""
    if not path.is_file():
        raise InputError(f"{path} is {'not a file' if path.exists() else 'not there'}. Check the path.")
    limit = _Limit(path, megabytes)
    limit.check(path.stat().st_size)
    with path.open("rb") as file:
        start = file.read(8)
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {kind}. {_SAVE_AS}")
    if start.startswith(b"PAR1\x15"):
        return _parquet(path, limit)
    return _npz(path, limit) if start.startswith((b"PK\x03\x04", b"PK\x05\x06")) else _text(path, known, limit)


def _text(path: Path, known: str, limit: _Limit) -> Table:
    counts = np.zeros(len(DELIMITERS), int)
    with opened(path) as raw:
        while chunk := raw.read(2**20):
            counts += [chunk.count(mark.encode()) for mark in DELIMITERS]
            limit.check(raw.tell(), counts.max())
    header = _header(path, known)
    rows = read_rows(read_lines(path), lambda cells: cells == header, str(path))
    next(rows)
    header = header[: max(index for index, name in enumerate(header) if name) + 1]
    width, lines, blocks = len(header), [], []
    body = ((line, cells) for line, cells in rows if cells[:width] != header)  # joined files repeat their header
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
        table.columns.extend(_text_columns(table, name, column, limit))
    return table


def _header(path: Path, known: str) -> list[str]:
    """The first of the widest rows near the top, among those that hold `known` if any does."""
    seen = [cells for *_, cells in readings(islice(read_lines(path), TOP_LINES))]
    if not any(map(any, seen)):
        raise InputError(f"{path} is empty. {_SAVE_AS}")
    if any("\0" in cell for cells in seen for cell in cells):
        raise InputError(f"{path} is neither text nor a format that is read. {_SAVE_AS}")
    named = [cells for cells in seen if simplified(known) in map(simplified, cells)]
    return max(named or seen, key=lambda cells: max((i for i, cell in enumerate(cells) if cell), default=-1))


def _ragged(path: Path, line: int, cells: int, width: int) -> InputError:
    return InputError(
        f"{path}, line {line}: {cells} value(s) under {width} headings. Repair or delete the line, and put quotes "
        "round any value that holds the delimiter."
    )


def _text_columns(table: Table, name: str, values: pd.Series, limit: _Limit) -> list[Column]:
    """The column itself, or its entries if its cells are printed vectors, such as [0.1, 0.2] or [0.1 0.2]."""
    values = values.fillna("")
    if values.head(100).str.match(r"(?:\w+\()?\[[\s\[]*[-+]?\.?\d").mean() <= 0.5:
        return [Column(name, values)]
    if (cut := values.str.contains("...", regex=False)).any():
        raise InputError(
            f"{table.where(cut.argmax())}: the vector in '{name}' was shortened with '...' when it was saved. "
            "Save it as Parquet or NPZ, or call .tolist() on each vector first."
        )
    inside = pc.replace_substring_regex(pa.array(values), r"^(\w+\()?[\s\[]*|[\s\]]*\](,[^\]]*)?\)?$", "")
    limit.check(values=pc.sum(pc.count_substring_regex(inside, r"[\s,]+")).as_py())
    return _entries(table, name, pc.split_pattern_regex(inside, r"[\s,]+"), limit)


def _entries(table: Table, name: str, vectors: pa.Array | pa.ChunkedArray, limit: _Limit) -> list[Column]:
    rows = len(vectors)
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    odd = lengths != (usual := np.bincount(lengths).argmax())
    if odd.mean() > 0.2 or not usual:  # tags or tokens, and not an embedding with a few bad rows
        table.unread[name] = "lists of different lengths"
        return []
    if odd.any():
        raise InputError(
            f"{table.where(int(odd.argmax()))}: '{name}' has {lengths[odd.argmax()]} value(s), and most rows have "
            f"{usual}. Repair or drop the row."
        )
    while _is_list(vectors.type):
        vectors = pc.list_flatten(vectors)
    width = len(vectors) // rows
    if width * rows != len(vectors):
        raise InputError(f"{table.path}: the nested lists in '{name}' differ in size. Flatten them to one length.")
    limit.check(columns=width)
    flat = _series(vectors)
    return [Column(f"{name}[{i}]", flat.iloc[i::width].reset_index(drop=True), name) for i in range(width)]


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _series(values: pa.Array | pa.ChunkedArray) -> pd.Series:
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        return pd.Series(values.to_numpy(zero_copy_only=False))
    return pd.Series(values.cast(pa.large_string()), dtype=TEXT).fillna("")


def _parquet(path: Path, limit: _Limit) -> Table:
    try:
        with ParquetFile(path) as file:
            content = pa.Table.from_batches(list(_batches(file, limit)))
            indices = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None
    table = Table(path, [])
    for name, values in zip(content.column_names, content.columns, strict=True):
        try:
            if _is_list(values.type) and pc.list_value_length(values).unique().to_pylist() != [1]:
                table.columns.extend(_entries(table, name, values, limit))
            elif (series := _series(pc.list_flatten(values) if _is_list(values.type) else values)).dtype == TEXT:
                table.columns.extend(_text_columns(table, name, series, limit))
            else:
                table.columns.append(Column(name, series))
        except pa.ArrowException:
            table.unread[name] = "neither numbers nor text"
    table.unread.update({name: INDEX for name in indices if isinstance(name, str)})
    return table


def _batches(file: ParquetFile, limit: _Limit) -> Iterator[pa.RecordBatch]:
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


def _npz(path: Path, limit: _Limit) -> Table:
    table, size, values = Table(path, []), 0, 0
    arrays: dict[str, np.ndarray] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            limit.check(sum(member.file_size for member in archive.infolist()))
            if not (members := [name for name in archive.namelist() if name.endswith(".npy")]):
                raise InputError(f"{path} is a workbook, a checkpoint or another zip with no arrays. {_SAVE_AS}")
            for member in members:
                with archive.open(member) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                    shape, _, dtype = read_header(file)
                    size, values = size + math.prod(shape) * dtype.itemsize, values + math.prod(shape)
                    limit.check(size, values)
                    if dtype.hasobject:
                        table.unread[member[:-4]] = PICKLED
                        continue
                    file.seek(0)
                    array = np.lib.format.read_array(file, allow_pickle=False)
                arrays |= {name: array[name] for name in dtype.names} if dtype.names else {member[:-4]: array}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None
    for name, array in arrays.items():
        if not array.ndim or not array.size or array.dtype.kind not in "biufSU":
            table.unread[name] = "not a number or text for each row"
            continue
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8", "replace")
        matrix = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(len(array), -1).T
        limit.check(columns=len(table.columns) + len(matrix))
        series = [pd.Series(values, dtype=TEXT if array.dtype.kind == "U" else None) for values in matrix]
        table.columns.extend(
            [Column(name, series[0])]
            if len(series) == 1
            else [Column(f"{name}[{index}]", values, name) for index, values in enumerate(series)]
        )
    return table
