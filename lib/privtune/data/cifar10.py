"""CIFAR-10 (Krizhevsky, 2009), from Hugging Face's parquet files or a torchvision folder."""

import pickletools
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from privtune.data.base import Data, Part
from privtune.data.download import Remote, download
from privtune.data.images import decode, digits
from privtune.errors import InputError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_HUB = "https://huggingface.co/datasets/uoft-cs/cifar10/resolve/0b2714987fa478483af9968de7c934580d0bb9a2"
REMOTES = {
    split: Remote(
        f"{split}-00000-of-00001.parquet", f"{_HUB}/plain_text/{split}-00000-of-00001.parquet", sha256
    )
    for split, sha256 in [
        ("train", "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883"),
        ("test", "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de"),
    ]
}


def find(folder: Path) -> dict[str, list[Path]]:
    files = {split: _files(folder, split) for split in REMOTES}
    return files if all(files.values()) else {}


def fetch(folder: Path) -> None:
    for split, remote in REMOTES.items():
        if not _files(folder, split):
            download(remote, folder, wanted=f"CIFAR-10's {split}-*.parquet (or cifar-10-batches-py)")


def read(folder: Path, train: int | None = None, test: int | None = None) -> Data:
    """The first `train` and `test` images of the two splits (None: all), as uint8 [rows, 32, 32, 3]."""
    parts = {}
    for (split, paths), rows in zip(find(folder).items(), (train, test), strict=True):
        stream = (row for path in paths for row in (_parquet if path.suffix == ".parquet" else _batch)(path))
        found = list(islice(stream, rows))
        if len(found) < (rows or 1):
            raise InputError(
                f"{folder} has {len(found):,} {split} images, and {rows or 1:,} are needed. Move its {split} "
                "files away and run `privtune data cifar10` to download the whole set."
            )
        parts[split] = Part(np.stack([image for image, _ in found]), np.array([label for _, label in found]))
    return Data(parts, CLASSES)


def stand_in(train: int = 1000, test: int = 200) -> Data:
    parts = {
        "train": digits(train, 32, seed=0, pool=slice(1400)),
        "test": digits(test, 32, seed=1, pool=slice(1400, None)),
    }
    return Data(parts, tuple("0123456789"))


def _files(folder: Path, split: str) -> list[Path]:
    for place in (folder, folder / "plain_text", folder / "cifar-10-batches-py"):
        if shards := sorted(place.glob(f"{split}-*.parquet")):
            # A whole download beside a sharded sample would otherwise repeat its rows.
            return [path for path in shards if path.name == REMOTES[split].name] or _unbroken(shards)
        if batches := sorted(place.glob("data_batch_[1-5]" if split == "train" else "test_batch")):
            return _unbroken(batches)
    return []


def _unbroken(paths: list[Path]) -> list[Path]:
    """Experiments address images by row number, so a gap among numbered files must not pass unseen."""
    for index, path in enumerate(paths):
        if "-of-" in path.name and f"-{index:05}-of-" not in path.name:
            raise InputError(
                f"Shard {index:05} is missing or repeated before {path}. Restore the full series."
            )
        if path.name.startswith("data_batch") and not path.name.endswith(str(index + 1)):
            raise InputError(f"data_batch_{index + 1} is missing beside {path}. Restore it.")
    return paths


def _parquet(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    try:
        with ParquetFile(path) as file:
            if not {"img", "label"} <= set(file.schema_arrow.names):
                raise InputError(
                    f"{path} needs the columns img and label, but has {file.schema_arrow.names}."
                )
            rows = (
                row
                for batch in file.iter_batches(1000, columns=["img", "label"])
                for row in batch.to_pylist()
            )
            for number, row in enumerate(rows):
                content = row["img"]["bytes"] if isinstance(row["img"], dict) else row["img"]
                image = np.asarray(decode(content or b"", f"Row {number} of {path}"))
                if image.shape != (32, 32, 3) or row["label"] not in range(10):
                    raise InputError(
                        f"Row {number} of {path} is not a 32-pixel image with a label from 0 to 9."
                    )
                yield image, row["label"]
    except (pa.ArrowException, OSError):
        raise InputError(
            f"{path} is not a whole parquet file. Delete it, and it is downloaded again."
        ) from None


def _batch(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    """Torchvision's batches are pickles. Their opcodes are listed here, and none is ever executed."""
    labels: list[int] = []
    pixels, key = b"", None
    try:
        for opcode, value, _ in pickletools.genops(path.read_bytes()):
            if isinstance(value, str | bytes):
                text = value.encode("latin-1", "replace") if isinstance(value, str) else value
                pixels, key = max(pixels, text, key=len), text
            elif key == b"labels" and opcode.name.startswith("BININT"):
                labels.append(value)  # type: ignore[arg-type]
    except ValueError:
        labels = []
    if not labels or len(pixels) != 3072 * len(labels) or not set(labels) <= set(range(10)):
        raise InputError(
            f"{path} is not a whole CIFAR-10 batch. Delete its folder, and it is downloaded again."
        )
    yield from zip(
        np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, strict=True
    )
