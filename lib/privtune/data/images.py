"""Read and decode images, and make stand-in images from scikit-learn's digits."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow.parquet import ParquetFile

from privtune.data.base import Part
from privtune.data.files.download import is_web_page
from privtune.errors import InputError


def decode(source: bytes | Path, where: str) -> Image.Image:
    """An RGB image from a file or its bytes. `where` names it in an error."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError):
        raise InputError(f"{where} is not a readable image. Replace it, or get the data set again.") from None


@contextmanager
def stored_files(place: Path) -> Iterator[dict[str, Callable[[], bytes]]]:
    """What is in a zip or directly in a folder: the path of each file, and a function that reads it."""
    if place.is_dir():
        yield {path.as_posix(): path.read_bytes for path in place.iterdir()}
        return
    try:
        with zipfile.ZipFile(place) as archive:
            yield {name: partial(archive.read, name) for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error):
        fault = "a web page, saved in place of the zip" if is_web_page(place) else "cut short or damaged"
        raise InputError(f"{place} is {fault}. Delete it and get it again.") from None


def parquet_rows(path: Path, image: str, labels: list[str]) -> Iterator[tuple[str, bytes, dict[str, Any]]]:
    """Stream a Hugging Face parquet file: each row's name for an error, its `image` file, and its `labels`."""
    try:
        with ParquetFile(path) as file:
            if not {image, *labels} <= set(file.schema_arrow.names):
                raise InputError(f"{path} needs the columns {[image, *labels]}, but has {file.schema_arrow.names}.")
            rows = (row for batch in file.iter_batches(1000, columns=[image, *labels]) for row in batch.to_pylist())
            for number, row in enumerate(rows):
                content = row[image]["bytes"] if isinstance(row[image], dict) else row[image]
                yield f"Row {number} of {path}", content or b"", row
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is not a whole parquet file. Delete it, and it is downloaded again.") from None


def unbroken(shards: list[Path]) -> list[Path]:
    """Experiments address images by row number, so a gap among numbered shards must not pass unseen."""
    for index, path in enumerate(shards):
        if "-of-" in path.name and f"-{index:05}-of-" not in path.name:
            raise InputError(f"Shard {index:05} is missing or repeated before {path}. Restore the full series.")
    return shards


def face_part(names: Iterable[str], images: np.ndarray, labels: np.ndarray) -> Part:
    """Faces with their `labels` [attributes, rows], under those `names`. `y` is gender."""
    attributes = dict(zip(names, np.ascontiguousarray(labels), strict=True))
    return Part(images, attributes["gender"], attributes)


def digits(rows: int, size: int, *, seed: int, pool: slice = slice(None)) -> Part:
    """Handwritten digits from `pool`, in random colours, as uint8 images [rows, size, size, 3]."""
    from sklearn.datasets import load_digits

    source, rng = load_digits(), np.random.default_rng(seed)
    chosen = rng.choice(np.arange(len(source.target))[pool], rows)
    grey = (Image.fromarray((image * 15).astype(np.uint8)) for image in source.images[chosen])
    ink = (
        np.stack([np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)) for image in grey])[..., None] / 240
    )
    paper, pen = rng.uniform(20, 70, (rows, 1, 1, 3)), rng.uniform(160, 240, (rows, 1, 1, 3))
    return Part((paper + ink * (pen - paper)).astype(np.uint8), source.target[chosen].astype(np.int64))
