"""CIFAR-10 (Krizhevsky, 2009), from Hugging Face's parquet files or a torchvision folder."""

import pickletools
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from privtune.data.base import Data, Part
from privtune.data.files.download import Remote, download
from privtune.data.images import decode, digits, parquet_rows, unbroken
from privtune.errors import InputError

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_HUB = "https://huggingface.co/datasets/uoft-cs/cifar10/resolve/0b2714987fa478483af9968de7c934580d0bb9a2"
REMOTES = {
    split: Remote(f"{split}-00000-of-00001.parquet", f"{_HUB}/plain_text/{split}-00000-of-00001.parquet", sha256)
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
            return [path for path in shards if path.name == REMOTES[split].name] or unbroken(shards)
        if batches := sorted(place.glob("data_batch_[1-5]" if split == "train" else "test_batch")):
            if split == "train" and not batches[-1].name.endswith(str(len(batches))):
                raise InputError(f"A batch is missing before {batches[-1]}. Restore the full series.")
            return batches
    return []


def _parquet(path: Path) -> Iterator[tuple[np.ndarray, int]]:
    for where, content, row in parquet_rows(path, "img", ["label"]):
        image = np.asarray(decode(content, where))
        if image.shape != (32, 32, 3) or row["label"] not in range(10):
            raise InputError(f"{where} is not a 32-pixel image with a label from 0 to 9. Get the file again.")
        yield image, row["label"]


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
        raise InputError(f"{path} is not a whole CIFAR-10 batch. Delete its folder, and it is downloaded again.")
    yield from zip(np.frombuffer(pixels, np.uint8).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, strict=True)
