"""Open text files and delimited tables as people save them."""

import csv
import gzip
import io
import json
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise, product
from pathlib import Path
from typing import Any

import ftfy

from privtune.errors import InputError

DELIMITERS = ",;\t|"
TOP_LINES = 50  # within which a table must start
_QUOTED = re.compile(r'"([^"]|"")*"')


def read_lines(path: Path, member: str | None = None) -> Iterator[str]:
    """The lines of a plain or gzipped file, or of a zip's `member`, streamed whatever their encoding.

    Each line is decoded alone, since a detector that reads a sample misreads a Windows byte far down a file.
    """
    with opened(path, member) as raw:
        for line in io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="surrogateescape"):
            yield unicodedata.normalize("NFC", ftfy.guess_bytes(line.encode(errors="surrogateescape"))[0])


@contextmanager
def opened(path: Path, member: str | None = None) -> Iterator[Any]:
    """The unpacked bytes of a plain or gzipped file, or of a zip's `member`."""
    try:
        with path.open("rb") as file:
            if member:
                archive = zipfile.ZipFile(file)
                yield archive.open({Path(name).name: name for name in archive.namelist()}[member])
            else:
                yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (EOFError, KeyError, UnicodeError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is cut short or damaged. Delete it and get it again.") from None


def column_name(text: str) -> str:
    """A header cell without its case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


def whole_number(text: str) -> int | None:
    """The whole number written as 5, 5.0, 5,0 or 5E+00, or None."""
    if (
        re.fullmatch(r"\d{1,15}([.,]\d*)?([eE]\+?\d{1,2})?", text)
        and (value := float(text.replace(",", "."))).is_integer()
    ):
        return int(value)
    return None


def read_rows(
    lines: Iterable[str], is_start: Callable[[list[str]], bool], where: str
) -> Iterator[tuple[int, list[str]]]:
    """The line number and stripped cells of each row that is not blank, from the first that `is_start` accepts.

    Titles and junk above that row are skipped. The delimiter is the one under which it is accepted:
    csv.Sniffer and CleverCSV, which cannot be told what a header holds, each misread some ordinary files.
    """
    lines = iter(lines)
    top = list(islice(lines, TOP_LINES))
    for skipped, delimiter, cells in readings(top):
        if is_start(cells):
            yield from _rows(chain(top[skipped:], lines), delimiter, skipped, where)
            return


def readings(lines: Iterable[str]) -> Iterator[tuple[int, str, list[str]]]:
    """The index and the cells of each line under each delimiter, for a caller who knows what a header holds."""
    csv.field_size_limit(2**30)
    for (index, line), delimiter in product(enumerate(lines), DELIMITERS):
        if cells := next(csv.reader([line[: 2**22]], delimiter=delimiter, skipinitialspace=True), []):
            yield index, delimiter, [cell.strip() for cell in cells]


def _rows(lines: Iterator[str], delimiter: str, skipped: int, where: str) -> Iterator[tuple[int, list[str]]]:
    lines = _quote_tabbed(lines) if delimiter == "\t" else (line.rstrip() + "\n" for line in lines)
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{where}, line {number}: a quote is not closed at the end of its value. Close it, and double any "
            "quote inside a quoted value."
        ) from None


def _quote_tabbed(lines: Iterator[str]) -> Iterator[str]:
    """Tab-separated exports seldom escape quotes, and an unclosed one would swallow the lines after it.

    So a line with all its cells is one row, unless it opens a quote and the next line has too few cells to be
    a row: that is a spreadsheet's cell with a line break.
    """
    header, inside = next(lines), False
    yield header
    for line, following in pairwise(chain(lines, [header])):
        cells = line.rstrip("\n").split("\t")
        unbalanced = line.count('"') % 2 == 1
        broken = unbalanced and min(line.count("\t"), following.count("\t")) < header.count("\t")
        if inside or (broken and any(cell.startswith('"') for cell in cells)):
            inside ^= unbalanced
            yield line
        else:
            yield ("\t".join(c if _QUOTED.fullmatch(c) else '"' + c.replace('"', '""') + '"' for c in cells) + "\n")
