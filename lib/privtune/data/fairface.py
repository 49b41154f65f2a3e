"""FairFace (Kärkkäinen and Joo, 2021; CC BY 4.0), from the official zip or folders, or Hugging Face's parquet files."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from privtune.data.base import Data
from privtune.data.files.download import Remote, download
from privtune.data.files.text import column_name, read_lines, read_rows
from privtune.data.images import decode, face_part, parquet_rows, stored_files, unbroken
from privtune.errors import InputError, MissingData

# In the order of the parquet files' indices.
ATTRIBUTES = {
    "age": ("0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", "70+"),
    "gender": ("Male", "Female"),
    "race": ("East Asian", "Indian", "Black", "White", "Middle Eastern", "Latino_Hispanic", "Southeast Asian"),
}
SPLITS = {"train": "train", "validation": "val"}  # the parquet files' names, and the official ones
_HUB = "https://huggingface.co/datasets/HuggingFaceM4/FairFace/resolve/54d573cdb8b5af490ba8da9da2799628f6e5c496/0.25"
REMOTES = {
    name: Remote(name, f"{_HUB}/{name}", sha256)
    for name, sha256 in [
        (
            "train-00000-of-00002-d405faba4f4b9b85.parquet",
            "acebfc4a735050d0ee618b3c690ad91e1b11bcc25151f398f06990bc15e99d06",
        ),
        (
            "train-00001-of-00002-dd3cb68164727418.parquet",
            "e8ec1fb27f0745c166b218708bf4923811cd41d85cb998f09f8f624b0eb40326",
        ),
        (
            "validation-00000-of-00001-951dbd63c8724ee1.parquet",
            "d0cfac2888356b3d3fa3d837bc30961d8c860934e4c5df862e8cb87812bfa137",
        ),
    ]
}
_MONTHS = {"mar": 3, "mär": 3, "sep": 9, "oct": 10, "okt": 10}

Face = tuple[str, bytes, list[int]]  # where it is from, its image file, and its three class indices


def find(folder: Path) -> list[Path]:
    """The two label files if their images are there too, else the parquet files."""
    tables = [folder / f"fairface_label_{name}.csv" for name in SPLITS.values()]
    if all(table.is_file() for table in tables) and _images(folder):
        return tables
    shards = [sorted(folder.glob(f"{split}-*.parquet")) for split in SPLITS]
    return [path for paths in shards for path in paths] if all(shards) else []


def fetch(folder: Path) -> None:
    if images := _images(folder):
        raise MissingData(
            f"{images} needs fairface_label_train.csv and fairface_label_val.csv in {folder}. Get them from "
            "https://github.com/joojs/fairface, or move the images away to have everything downloaded."
        )
    for remote in REMOTES.values():
        download(remote, folder, wanted="fairface-img-margin025-*.zip with its two label files, or the parquet files")


def read(folder: Path, size: int = 64, train: int | None = None, validation: int | None = None) -> Data:
    """The first `train` and `validation` faces (None: all), as uint8 [rows, size, size, 3]. `y` is gender."""
    files, parts = find(folder), {}
    for split, rows in zip(SPLITS, (train, validation), strict=True):
        faces = _listed(folder, SPLITS[split]) if files[0].suffix == ".csv" else _parquet(files, split)
        pixels, labels = bytearray(), []
        for where, content, classes in islice(faces, rows):
            pixels += decode(content, where).resize((size, size), Image.Resampling.LANCZOS).tobytes()
            labels.append(classes)
        if len(labels) < (rows or 1):
            raise InputError(
                f"{folder} has {len(labels):,} labelled {split} images, and {rows or 1:,} are needed. Move its files "
                "away and run `privtune data fairface` to download the whole set."
            )
        parts[split] = face_part(
            ATTRIBUTES, np.frombuffer(pixels, np.uint8).reshape(-1, size, size, 3), np.array(labels).T
        )
    return Data(parts, ATTRIBUTES["gender"], ATTRIBUTES)


def stand_in(size: int = 36, train: int = 1000, validation: int = 300) -> Data:
    """Generated stripes, whose direction is gender and contrast age. Race, a tint, is the planted leak."""
    rng, parts = np.random.default_rng(0), {}
    wave = np.sin(np.arange(size) * 2 * np.pi / 8)
    for split, rows in zip(SPLITS, (train, validation), strict=True):
        age, gender, race = (rng.permutation(rows) % len(names) for names in ATTRIBUTES.values())
        stripes = np.where(gender[:, None, None], wave[:, None], wave) * (15 + 7 * age[:, None, None])
        tint = 35 * np.cos(2 * np.pi * (race[:, None] / 7 + np.arange(3) / 3))
        pixels = 128 + stripes[..., None] + tint[:, None, None] + rng.normal(0, 20, (rows, size, size, 3))
        parts[split] = face_part(ATTRIBUTES, pixels.clip(0, 255).astype(np.uint8), np.stack([age, gender, race]))
    return Data(parts, ATTRIBUTES["gender"], ATTRIBUTES)


def _images(folder: Path) -> Path | None:
    """The folder that holds train/ and val/, else the zip."""
    named = sorted(folder.glob("fairface-img-margin025*"))
    unpacked = [place for place in (folder, *named) if all((place / name).is_dir() for name in SPLITS.values())]
    return next(iter(unpacked + [path for path in named if path.suffix == ".zip"]), None)


def _listed(folder: Path, split: str) -> Iterator[Face]:
    """The faces of a label file, in its order. It may list images that are not there."""
    table, place = folder / f"fairface_label_{split}.csv", _images(folder) or folder
    columns = ["file", *ATTRIBUTES]
    rows = read_rows(read_lines(table), lambda cells: set(columns) <= set(map(column_name, cells)), str(table))
    header = [column_name(cell) for cell in next(rows, (0, []))[1]]
    if not header:
        raise InputError(f"{table} needs the columns {', '.join(columns)}. Get it again.")
    with stored_files(place / split if place.is_dir() else place) as files:
        readers = {_short(name): reader for name, reader in files.items()}
        for line, cells in rows:
            if len(cells) <= max(map(header.index, columns)):
                raise InputError(f"{table}, line {line}: {len(cells)} values under {len(header)} headings. Repair it.")
            name, *labels = (cells[header.index(column)] for column in columns)
            if reader := readers.get(_short(name)):
                classes = [_class(a, text, f"{table}, line {line}") for a, text in zip(ATTRIBUTES, labels, strict=True)]
                yield f"{name} in {place}", reader(), classes


def _short(name: str) -> str:
    return "/".join(name.replace("\\", "/").lower().split("/")[-2:])


def _class(attribute: str, text: str, where: str) -> int:
    names = ATTRIBUTES[attribute]
    wanted = _age(text) if attribute == "age" else text
    for index, name in enumerate(names):
        if column_name(name) == column_name(wanted):
            return index
    raise InputError(f"{where}: {attribute} is '{text}', not one of {', '.join(names)}. Repair the line.")


def _age(text: str) -> str:
    """Undo a spreadsheet's reading of 3-9 and 10-19 as dates, in whichever way it then wrote them."""
    numbers = {int(digits) for digits in re.findall(r"\d+", text)}
    numbers |= {number for month, number in _MONTHS.items() if month in text.lower()}
    if {3, 9} <= numbers:
        return "3-9"
    if 10 in numbers and numbers & {19, 2019}:
        return "10-19"
    return "70+" if numbers == {70} else text


def _parquet(files: list[Path], split: str) -> Iterator[Face]:
    for path in unbroken([path for path in files if path.name.startswith(split)]):
        for where, content, row in parquet_rows(path, "image", list(ATTRIBUTES)):
            values = (names[row[a]] if row[a] in range(len(names)) else str(row[a]) for a, names in ATTRIBUTES.items())
            yield where, content, [_class(a, text, where) for a, text in zip(ATTRIBUTES, values, strict=True)]
