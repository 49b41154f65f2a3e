"""Open text files and delimited tables as people save them."""

import codecs
import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, cast

from privtune.errors import InputError

_DELIMITERS = ",;\t|"
_LINES_TO_SNIFF = 50

# A byte that is not UTF-8 comes, in practice, from Windows.
codecs.register_error(
    "windows",
    lambda e: (cast(UnicodeDecodeError, e).object[e.start : e.end].decode("cp1252", "replace"), e.end),  # type: ignore[attr-defined]
)


def read_lines(path: Path, member: str | None = None) -> Iterator[str]:
    """The lines of a plain or gzipped file, or of a zip's `member`, streamed whatever their encoding."""
    try:
        with _open(path, member) as raw:
            start = raw.read(2)
            raw.seek(0)
            encoding = "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
            yield from io.TextIOWrapper(raw, encoding, errors="windows")
    except (EOFError, KeyError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path} is cut short or damaged. Delete it and get it again.") from None


def _open(path: Path, member: str | None) -> IO[bytes]:
    if member:
        with zipfile.ZipFile(path) as archive:
            return archive.open({Path(name).name: name for name in archive.namelist()}[member])
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def column_name(text: str) -> str:
    """A header cell without its case, spaces and punctuation."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


def read_rows(lines: Iterable[str], is_start: Callable[[list[str]], bool]) -> Iterator[tuple[int, list[str]]]:
    """The line number and stripped cells of each row that is not blank, from the first that `is_start` accepts.

    Titles and junk above that row are skipped. The delimiter is the one under which it is accepted.
    """
    lines = iter(lines)
    top = list(islice(lines, _LINES_TO_SNIFF))
    for skipped, line in enumerate(top):
        for delimiter in _DELIMITERS:
            if is_start([cell.strip() for cell in _split(line, delimiter)]):
                for number, cells in _rows(chain(top[skipped:], lines), delimiter):
                    if any(cells := [cell.strip() for cell in cells]):
                        yield skipped + number, cells
                return


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _rows(lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(2**30)
    reader = csv.reader(
        _close_stray_quotes(lines) if delimiter == "\t" else lines, delimiter=delimiter, skipinitialspace=True
    )
    for cells in reader:
        yield reader.line_num, cells


def _close_stray_quotes(lines: Iterator[str]) -> Iterator[str]:
    """Tab-separated exports seldom escape quotes, and an unclosed one would swallow the lines after it.

    A line with all its cells is taken as one row. A spreadsheet's row with a line break has too few, and passes.
    """
    header = next(lines)
    yield header
    for line in lines:
        cells = line.rstrip("\n").split("\t")
        if len(cells) == header.count("\t") + 1 > 2:
            line = (
                "\t".join(
                    c if re.fullmatch(r'"([^"]|"")*"', c) else '"' + c.replace('"', '""') + '"' for c in cells
                )
                + "\n"
            )
        yield line
