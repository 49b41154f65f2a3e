"""The official CIFAR-10-C (Hendrycks and Dietterich, 2019; CC BY 4.0), memory-mapped from its files or its tar."""

import tarfile
from pathlib import Path

import numpy as np

from privtune.data import cifar10
from privtune.data.base import Data, Part
from privtune.data.corruptions import CORRUPTIONS, corrupt
from privtune.data.files.download import Remote, download
from privtune.errors import InputError

REMOTE = Remote(
    "CIFAR-10-C.tar",
    "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
    "c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
)
FILES = [f"{name}.npy" for name in ("labels", *CORRUPTIONS)]
SEVERITIES = 5


def find(folder: Path) -> Path | None:
    """The folder that has all 16 files, else the tar."""
    for place in (folder, folder / "CIFAR-10-C"):
        if all((place / name).is_file() for name in FILES):
            return place
    return folder / REMOTE.name if (folder / REMOTE.name).is_file() else None


def fetch(folder: Path) -> None:
    missing = [name for name in FILES if not any(folder.rglob(name))]
    download(REMOTE, folder, wanted=", ".join(missing) if 0 < len(missing) < len(FILES) else "CIFAR-10-C (2.9 GB)")


def read(folder: Path) -> Data:
    """A part for each of the 15 corruptions, with the images of severity 5."""
    place = find(folder) or folder
    labels, parts = _array(place, "labels.npy"), {}
    if labels.ndim != 1 or not len(labels) or len(labels) % SEVERITIES or not np.isin(labels, range(10)).all():
        raise InputError(f"labels.npy in {place} must hold classes 0 to 9, for five severities. Get it again.")
    worst = slice(-(len(labels) // SEVERITIES), None)
    for name in CORRUPTIONS:
        images = _array(place, f"{name}.npy")
        if images.shape != (len(labels), 32, 32, 3) or images.dtype != np.uint8:
            raise InputError(
                f"{name}.npy in {place} is {images.dtype} {list(images.shape)}, not uint8 "
                f"[{len(labels)}, 32, 32, 3]. Get it again."
            )
        parts[name] = Part(images[worst], np.array(labels[worst], np.int64))
    return Data(parts, cifar10.CLASSES)


def stand_in() -> Data:
    clean = cifar10.stand_in(train=1, test=100)
    test = clean["test"]
    return Data({name: Part(corrupt(test.x, name), test.y) for name in CORRUPTIONS}, clean.classes)


def _array(place: Path, name: str) -> np.ndarray:
    """The array, mapped where it lies. The tar is not compressed, so it needs no unpacking."""
    path, start = place / name, 0
    try:
        if place.is_file():
            with tarfile.open(place, "r:") as archive:
                path, start = place, {Path(each.name).name: each.offset_data for each in archive}[name]
        with path.open("rb") as file:
            file.seek(start)
            old = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = header(file)
            if dtype.hasobject:
                raise ValueError
            return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran else "C")
    except (EOFError, KeyError, ValueError, tarfile.TarError):
        raise InputError(f"{name} in {place} is missing, cut short or not an array of numbers. Get it again.") from None
