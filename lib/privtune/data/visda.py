"""VisDA-C (Peng et al., 2017), as folders train/CLASS/ and validation/CLASS/ of images, read when they are needed."""

import atexit
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from privtune.data.base import Data, Part
from privtune.data.images import decode, digits
from privtune.errors import InputError, MissingData

SPLITS = ("train", "validation")
_ENDINGS = (".jpg", ".jpeg", ".png")


def find(folder: Path) -> list[Path]:
    places = [folder / split for split in SPLITS]
    return places if all(place.is_dir() for place in places) else []


def fetch(folder: Path) -> None:
    raise MissingData(
        f"Missing the folders train and validation in {folder}. VisDA-C has terms of its own, so it is not "
        "downloaded: get train.tar and validation.tar of the classification track from "
        "https://github.com/VisionLearningGroup/taskcv-2017-public and unpack them there. The quick profile "
        "without --data needs no download."
    )


def read(folder: Path) -> Data:
    """The paths of the synthetic ("train") and the real ("validation") images."""
    found = {split: _by_class(folder / split) for split in SPLITS}
    classes = tuple(found["train"])
    if len(classes) < 2 or classes != tuple(found["validation"]):
        raise InputError(
            f"train and validation in {folder} need the same folders of images, one for each class, but have "
            f"{list(classes)} and {list(found['validation'])}. Unpack both archives again."
        )
    parts = {}
    for split, files in found.items():
        labels = np.repeat(np.arange(len(classes)), [len(paths) for paths in files.values()])
        parts[split] = Part([path for paths in files.values() for path in paths], labels)
    return Data(parts, classes)


def stand_in() -> Data:
    """Generated folders: light digits on dark to train on, and dark on light as the shifted domain."""
    folder = Path(tempfile.mkdtemp(prefix="privtune-visda-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for seed, split in enumerate(SPLITS):
        images = digits(100, 40, seed=seed)
        for number, (image, label) in enumerate(zip(images.x, images.y, strict=True)):
            if label < 3:
                (folder / split / str(label)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(255 - image if seed else image).save(folder / split / str(label) / f"{number}.png")
    return read(folder)


class Images(Dataset[tuple[Tensor, int]]):
    """Some `rows` of a part, as centre crops of `size` pixels with ImageNet's normalisation."""

    def __init__(self, part: Part, rows: np.ndarray, size: int) -> None:
        from torchvision.models import ResNet50_Weights

        self.paths, self.labels = [part.x[row] for row in rows], part.y[rows]
        self._prepare = ResNet50_Weights.IMAGENET1K_V1.transforms(crop_size=size, resize_size=size * 8 // 7)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._prepare(decode(self.paths[index], str(self.paths[index]))), int(self.labels[index])


def _by_class(folder: Path) -> dict[str, list[Path]]:
    def visible(place: Path) -> list[Path]:
        return sorted(path for path in place.iterdir() if not path.name.startswith((".", "__")))

    classes = sorted((place for place in visible(folder) if place.is_dir()), key=lambda place: place.name.lower())
    found = {place.name.lower(): [p for p in visible(place) if p.suffix.lower() in _ENDINGS] for place in classes}
    return {name: paths for name, paths in found.items() if paths}
