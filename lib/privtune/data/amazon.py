"""Amazon reviews of Electronics (the source) and Watches (the target), from any edition's files."""

import html
import json
import re
import sqlite3
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from privtune.data.base import Data, Part
from privtune.data.files.download import Remote, download
from privtune.data.files.text import column_name, read_lines, read_rows, whole_number
from privtune.errors import InputError

REMOTES = {
    name.lower(): Remote(f"{name}.txt.gz", f"https://snap.stanford.edu/data/amazon/{name}.txt.gz", sha256)
    for name, sha256 in [
        ("Electronics", "9029cee5e6f7209ceee7e4d52910397023c59d599430eb84b05fa1a6b822e3f4"),
        ("Watches", "515108f52734df3ce8e9d40d771d4200394f8d72ead034fe1a9a8f08456ff5d5"),
    ]
}
CLASSES = ("1", "2", "3", "4", "5")
# Each edition's names for the rating and the body. Titles are left out, since many spell out the rating.
_FIELDS = [("starrating", "reviewbody"), ("overall", "reviewtext"), ("rating", "text"), ("reviewscore", "reviewtext")]
_ENDINGS = re.compile(r"\.(txt|jsonl?|ndjson|tsv|csv|db|sqlite)(\.gz)?$")

Review = tuple[str, Any, Any]  # where it stands in its file, its rating and its text


def find(folder: Path) -> dict[str, Path]:
    files = {name: path for name in REMOTES if (path := _file(folder, name))}
    return files if len(files) == len(REMOTES) else {}


def fetch(folder: Path) -> None:
    for name, remote in REMOTES.items():
        if not _file(folder, name):
            download(remote, folder, wanted=f"a file of reviews with '{name}' in its name")


def read(folder: Path, rows: int | None = None) -> Data:
    """Each category's first `rows` reviews (None: all) as lower-case words, without empty or repeated texts.

    A repeated text could otherwise be in the support set and in the holdout.
    """
    parts = {}
    for name, path in find(folder).items():
        stars: dict[str, int] = {}
        for where, rating, text in islice(_reviews(path), rows):
            if words := _words(text):
                stars.setdefault(words, _stars(rating, f"{path}, {where}"))
        if not stars:
            raise InputError(
                f"{path} has no reviews. It needs the fields star_rating and review_body, overall and reviewText, "
                "rating and text, or review/score and review/text."
            )
        parts[name] = Part(list(stars), np.array(list(stars.values())) - 1)
    return Data(parts, CLASSES)


def stand_in(rows: int = 600) -> Data:
    """Generated reviews: a few words give the rating away, and two of them mean the opposite among watches."""
    rng, parts = np.random.default_rng(0), {}
    for name in REMOTES:
        labels, texts = rng.choice(5, rows, p=[0.15, 0.1, 0.1, 0.2, 0.45]), []
        for label in labels:
            kinds = rng.integers(4, size=3)
            cues = [f"cue{4 - label if name == 'watches' and kind < 2 else label}x{kind}" for kind in kinds]
            texts.append(" ".join(rng.permutation(cues + [f"word{n}" for n in rng.integers(80, size=7)])))
        parts[name] = Part(texts, labels)
    return Data(parts, CLASSES)


def _file(folder: Path, name: str) -> Path | None:
    files = {path: path.name.lower() for path in sorted(folder.glob("*"))}
    found = [p for p, n in files.items() if name in n and _ENDINGS.search(n) and not n.startswith((".", "~", "meta"))]
    # An archive may lie beside its own unpacked copy.
    found = [path for path in found if path.suffix != ".gz" or path.with_suffix("") not in found]
    if len(found) > 1:
        raise InputError(f"{folder} has several files of {name}: {', '.join(p.name for p in found)}. Keep one there.")
    return found[0] if found else None


def _reviews(path: Path) -> Iterator[Review]:
    if path.suffix.lower() in (".db", ".sqlite"):
        return _database(path)
    lines = read_lines(path)
    top = list(islice(lines, 50))
    lines = chain(top, lines)
    if re.search(r"\.(jsonl?|ndjson)(\.gz)?$", path.name.lower()) or "".join(top).lstrip().startswith("{"):
        return _json_lines(lines, path)
    if any(line.lstrip().startswith("review/score:") for line in top):
        return _blocks(lines)
    return _table(lines, path)


def _fields(names: Any) -> tuple[Any, Any] | None:
    """The two of `names` that are the rating and the body."""
    known = {column_name(name): name for name in names}
    return next(((known[rating], known[text]) for rating, text in _FIELDS if {rating, text} <= known.keys()), None)


def _blocks(lines: Iterator[str]) -> Iterator[Review]:
    block: dict[str, str] = {}
    for number, line in enumerate(chain(lines, [""]), 1):
        key, _, value = line.strip().partition(":")
        if (not key or key in block) and block:
            if "review/text" in block:
                yield f"the review before line {number}", block.get("review/score"), block["review/text"]
            block = {}
        if key.startswith("review/"):
            block[key] = value
        elif "review/text" in block and not key.startswith("product/"):  # a text that runs on
            block["review/text"] += f" {line}"


def _json_lines(lines: Iterator[str], path: Path) -> Iterator[Review]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                entry = {column_name(key): value for key, value in json.loads(line).items()}
            except (AttributeError, ValueError):
                raise InputError(f"{path}, line {number}: not a whole JSON object. Give one review a line.") from None
            rating, text = (next((entry[n] for n in names if n in entry), None) for names in zip(*_FIELDS, strict=True))
            yield f"line {number}", rating, text


def _table(lines: Iterator[str], path: Path) -> Iterator[Review]:
    rows = read_rows(lines, lambda cells: _fields(cells) is not None, str(path))
    _, header = next(rows, (0, []))
    positions = [header.index(name) for name in _fields(header) or ()]
    for number, cells in rows:
        if len(cells) <= max(positions) or any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} values under {len(header)} headings. Put quotes around "
                "the text, or remove the line."
            )
        if cells != header:
            yield f"line {number}", cells[positions[0]], cells[positions[1]]


def _database(path: Path) -> Iterator[Review]:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            rows = database.execute("SELECT star_rating, review_body FROM Review ORDER BY rowid")
            yield from ((f"row {number}", rating, text) for number, (rating, text) in enumerate(rows, 1))
    except sqlite3.Error as error:
        raise InputError(
            f"{path} has no table Review of star_rating and review_body ({error}). Export a CSV."
        ) from None


def _words(text: Any) -> str:
    text = None if text is None else unicodedata.normalize("NFC", str(text))  # JSON may escape its accents
    plain = html.unescape(re.sub(r"<br\s*/?>", " ", text or "", flags=re.IGNORECASE))
    return " ".join(re.findall(r"\w+(?:'\w+)?", plain.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")))


def _stars(rating: Any, where: str) -> int:
    if (stars := whole_number(str(rating).strip())) and stars <= len(CLASSES):
        return stars
    raise InputError(f"{where}: the rating is '{rating}', not a whole number from 1 to 5. Repair or remove it.")
