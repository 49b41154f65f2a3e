"""Open text files and delimited tables as people save them."""

import codecs
import csv
import gzip
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, cast

from privtune.errors import InputError

DELIMITERS = ",;\t|"
_LINES_TO_SNIFF = 50
_QUOTED = re.compile(r'"([^"]|"")*"')

# A byte that is not UTF-8 comes, in practice, from Windows.
codecs.register_error(
    "windows",
    lambda e: (cast(UnicodeDecodeError, e).object[e.start : e.end].decode("cp1252", "replace"), e.end),  # type: ignore[attr-defined]
)


def read_lines(path: Path, member: str | None = None) -> Iterator[str]:
    """The lines of a plain or gzipped file, or of a zip's `member`, streamed whatever their encoding."""
    with _checked(path, member) as raw:
        start = raw.read(2)
        raw.seek(0)
        encoding = "utf-16" if start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        for line in io.TextIOWrapper(raw, encoding, errors="windows"):
            yield unicodedata.normalize("NFC", line)


def read_chunks(path: Path) -> Iterator[bytes]:
    """The bytes of a plain or gzipped file, a megabyte at a time however long its lines are."""
    with _checked(path, None) as raw:
        yield from iter(lambda: raw.read(2**20), b"")


@contextmanager
def _checked(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with _open(path, member) as raw:
            yield raw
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

    Titles and junk above that row are skipped. The delimiter is the one under which it is accepted.
    """
    csv.field_size_limit(2**30)
    lines = iter(lines)
    top = list(islice(lines, _LINES_TO_SNIFF))
    for skipped, line in enumerate(top):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[: 2**22]], delimiter=delimiter, skipinitialspace=True), [])
            if cells and is_start([cell.strip() for cell in cells]):
                yield from _rows(chain(top[skipped:], lines), delimiter, skipped, where)
                return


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
