"""CelebA (Liu et al., 2015; non-commercial research only), from the official files or Kaggle's."""

import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from privtune.data.base import Data
from privtune.data.files.download import Remote, download, is_web_page, offline
from privtune.data.files.text import column_name, read_lines, read_rows, whole_number
from privtune.data.images import decode, face_part, stored_files
from privtune.errors import InputError, MissingData

ATTRIBUTES = {"gender": ("Female", "Male"), "eyeglasses": ("no", "yes"), "gray_hair": ("no", "yes")}
_OTHERS = """5_o_clock_shadow arched_eyebrows attractive bags_under_eyes bald bangs big_lips big_nose black_hair
blond_hair blurry brown_hair bushy_eyebrows chubby double_chin goatee heavy_makeup high_cheekbones mouth_slightly_open
mustache narrow_eyes no_beard oval_face pale_skin pointy_nose receding_hairline rosy_cheeks sideburns smiling
straight_hair wavy_hair wearing_earrings wearing_hat wearing_lipstick wearing_necklace wearing_necktie young"""
EVERY_ATTRIBUTE = ATTRIBUTES | dict.fromkeys(_OTHERS.split(), ("no", "yes"))
SPLITS = ("train", "validation")
TERMS = "https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html"
ACCEPT = "PRIVTUNE_ACCEPT_CELEBA"
REMOTES = [
    Remote(name, f"https://drive.usercontent.google.com/download?id={key}&export=download&confirm=t", f"md5:{md5}")
    for name, key, md5 in [
        ("list_attr_celeba.txt", "0B7EVK8r0v71pblRyaVFSWGxPY0U", "75e246fa4810816ffd6ee81facbd244c"),
        ("img_align_celeba.zip", "0B7EVK8r0v71pZjFTYXZWM3FlRnM", "00d2c5bc6d35e252742224ab0c1e8fcb"),
    ]
]
_COLUMNS = ("Male", "Eyeglasses", "Gray_Hair", *_OTHERS.title().split())
_ID_COLUMNS = ("imageid", "image", "filename", "file", "id", "")  # likeliest first
_PARTITIONS = (range(1, 162_771), range(162_771, 182_638))  # the official ones are runs of image numbers
_NUMBER = re.compile(r"(?:.*[/\\])?(\d{1,9})(\.jpe?g|\.png)?", re.IGNORECASE)


def find(folder: Path) -> list[Path]:
    """The label file and the images' folder or zip, if both are there."""
    table, images = _table(folder, "list_attr_celeba"), _images(folder)
    return [table, images] if table and images else []


def fetch(folder: Path) -> None:
    if not offline() and not _accepted():
        raise MissingData(
            f"CelebA is not in {folder}, and is downloaded only once you accept its terms at {TERMS}. To accept, run "
            f"`privtune data celeba` in a terminal with the same --data, or set {ACCEPT}=1. Or put the official "
            "files or Kaggle's there yourself."
        )
    for remote, present in zip(REMOTES, (_table(folder, "list_attr_celeba"), _images(folder)), strict=True):
        if not present:
            download(remote, folder, wanted=f"{remote.name} or Kaggle's form of it (CelebA's terms: {TERMS})")


def read(
    folder: Path, size: int = 64, train: int | None = None, validation: int | None = None, every: bool = False
) -> Data:
    """The central square of each face, as uint8 [rows, size, size, 3]. `y` is gender.

    The attributes are the leakage paper's three or, with `every`, all forty.
    If both counts fit in the official training partition, the parts are its first `train` images and the next
    `validation`. Otherwise they are the first images (None: all that are there) of the official partitions.
    """
    (table, place), parts = find(folder), {}
    attributes = EVERY_ATTRIBUTE if every else ATTRIBUTES
    with stored_files(place) as files:
        names = {number: name for name in files if "." in name[-5:] and (number := _number(name)) is not None}
        chosen = _choose(folder, names, train, validation)
        labels = _labels(table, {number for numbers in chosen for number in numbers}, _COLUMNS[: len(attributes)])
        for split, numbers in zip(SPLITS, chosen, strict=True):
            pixels = np.empty((len(numbers), size, size, 3), np.uint8)
            for row, name in enumerate(names[number] for number in numbers):
                image = decode(files[name](), f"{Path(name).name} in {place}")
                pixels[row] = np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS))
            classes = np.array([labels[number] for number in numbers], np.int64).reshape(-1, len(attributes)).T
            parts[split] = face_part(attributes, pixels, classes)
    return Data(parts, ATTRIBUTES["gender"], attributes)


def stand_in(size: int = 36, train: int = 1000, validation: int = 300, every: bool = False) -> Data:
    """Generated stripes, whose direction is gender. Eyeglasses are a red tint and gray hair a blue one.

    Each tint is a planted leak in a network trained for another attribute. As in CelebA, both are rare, and more
    common among men, so the label-only floor is above zero. With `every`, smiling, bangs and young are fair coins,
    each of which brightens a third of the image, and the other attributes are coins that do not show.
    """
    rng, parts = np.random.default_rng(0), {}
    attributes = EVERY_ATTRIBUTE if every else ATTRIBUTES
    wave = np.sin(np.arange(size) * 2 * np.pi / 8)
    for split, rows in zip(SPLITS, (train, validation), strict=True):
        # Every run of 20 rows has each share exactly, so even a small slice holds every class.
        slot = np.concatenate([rng.permutation(20) for _ in range(rows // 20 + 1)])[:rows]
        gender, eyeglasses, gray_hair = slot % 2, np.isin(slot, (0, 1, 3, 5, 7)), np.isin(slot, (1, 2, 9, 11))
        stripes = np.where(gender[:, None, None], wave[:, None], wave) * rng.uniform(25, 60, (rows, 1, 1))
        tint = 55 * np.stack([eyeglasses, np.zeros(rows), gray_hair], 1) + rng.normal(0, 6, (rows, 3))
        pixels = 110 + stripes[..., None] + tint[:, None, None] + rng.normal(0, 20, (rows, size, size, 3))
        coins = {name: rng.integers(2, size=rows) for name in attributes if name not in ATTRIBUTES}
        if every:
            shown = np.stack([coins[name] for name in ("smiling", "bangs", "young")], 1)
            pixels += 30 * shown[:, np.arange(size) * 3 // size, None, None]
        labels = np.stack([gender, eyeglasses, gray_hair, *coins.values()])
        parts[split] = face_part(attributes, pixels.clip(0, 255).astype(np.uint8), labels)
    return Data(parts, ATTRIBUTES["gender"], attributes)


def _accepted() -> bool:
    if os.environ.get(ACCEPT, "").strip().lower() in ("1", "yes", "true"):
        return True
    # A notebook's kernel may inherit a terminal's input, but its messages never go to one.
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        return False
    print(
        f"CelebA is for non-commercial research, and may not be passed on. Its terms are at {TERMS}.\n"
        "Do you accept them, and want to download 1.4 GB? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _places(folder: Path, name: str) -> list[Path]:
    return [*sorted(folder.glob(f"*/{name}")), *folder.glob(name)][::-1]


def _table(folder: Path, stem: str) -> Path | None:
    return next((path for end in (".txt", ".csv", ".zip", ".txt.zip") for path in _places(folder, stem + end)), None)


def _images(folder: Path) -> Path | None:
    """A folder with images in it, else the zip."""
    folders = [path for top in _places(folder, "img_align_celeba") for path in (top, top / "img_align_celeba")]
    filled = [path for path in folders if any(path.glob("[0-9]*.*"))]
    return next(iter(filled + _places(folder, "img_align_celeba.zip")), None)


def _number(name: str) -> int | None:
    return int(match[1]) if (match := _NUMBER.fullmatch(name)) else None


def _choose(folder: Path, present: Collection[int], train: int | None, validation: int | None) -> list[list[int]]:
    """The image numbers of each part."""
    table = _table(folder, "list_eval_partition")
    official = _partitions(table) if table else _PARTITIONS
    pools = [sorted(set(numbers).intersection(present)) for numbers in official]
    if train and validation and train + validation <= len(official[0]):
        pools[1] = pools[0][train:]
    # With no count at all, a sample of the training partition is still described as what it is.
    for split, pool, needed in zip(SPLITS, pools, (train or 1, validation or int(bool(train))), strict=True):
        if len(pool) < needed:
            raise InputError(
                f"{folder} has {len(pool):,} {split} images, and {needed:,} are needed. Ask for fewer, or move its "
                "files away and run `privtune data celeba` to download the whole set."
            )
    return [pools[0][:train], pools[1][:validation]]


def _lines(table: Path) -> Iterator[str]:
    """The lines of a table, with commas in place of the runs of spaces that align the official ones."""
    if is_web_page(table):
        raise InputError(f"{table} is a web page, saved in place of the file. Delete it and get it again.")
    for line in read_lines(table, table.name.split(".")[0] + ".txt" if table.suffix == ".zip" else None):
        yield line if re.search(r"[,;\t|]", line.rstrip()) else ",".join(line.split())


def _starts_partitions(cells: list[str]) -> bool:
    return len(cells) > 1 and (bool(_number(cells[0])) or "partition" in map(column_name, cells))


def _partitions(table: Path) -> list[list[int]]:
    parts: list[list[int]] = [[], [], []]
    columns = [0, 1]  # the official file has no header
    for line, cells in read_rows(_lines(table), _starts_partitions, str(table)):
        if "partition" in (header := [column_name(cell) for cell in cells]):
            columns = [next((header.index(n) for n in _ID_COLUMNS if n in header), 0), header.index("partition")]
            continue
        image, value = (cells[column] if column < len(cells) else "" for column in columns)
        number, part = _number(image), whole_number(value)
        if number is None or part is None or part > 2:
            raise InputError(f"{table}, line {line}: expected an image and 0, 1 or 2. Repair it, or delete the file.")
        parts[part].append(number)
    if not parts[0]:
        raise InputError(f"{table} lists no training image. Delete it, and the official partitions are used.")
    return parts[:2]


def _starts_labels(cells: list[str]) -> bool:
    return {"eyeglasses", "grayhair"} <= set(map(column_name, cells))


def _labels(table: Path, wanted: set[int], names: Sequence[str]) -> dict[int, list[int]]:
    """Each wanted image's class index in the columns of those `names`. Reading stops at the last of the images."""
    rows = read_rows(_lines(table), _starts_labels, str(table))
    header = [column_name(cell) for cell in next(rows, (0, []))[1]]
    while header and not header[-1]:
        header.pop()
    if lacking := [name for name in names if column_name(name) not in header]:
        raise InputError(f"{table} needs the columns {', '.join(lacking)}. Get it again.")
    if not set(header) & set(_ID_COLUMNS):  # the official file has no heading over the image names
        header.insert(0, "")
    key, labels = next(header.index(name) for name in _ID_COLUMNS if name in header), {}
    places = {name: header.index(column_name(name)) for name in names}
    for line, cells in rows:
        where = f"{table}, line {line}"
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"{where}: {len(cells)} values where {len(header)} are expected. Repair the line.")
        if (number := _number(cells[key])) in wanted:
            labels[number] = [_class(name, cells[place], where) for name, place in places.items()]
            if len(labels) == len(wanted):
                return labels
    raise InputError(f"{table} has no row for image {min(wanted - set(labels)):06}. It may be cut short: get it again.")


def _class(column: str, text: str, where: str) -> int:
    plain = re.sub(r"([.,]0+)?(e\+?0+)?$", "", text.lower())
    match = re.fullmatch(r"(\+?1|true|yes)|[-\u2212\u2013]1|0|false|no", plain)
    if not match:
        raise InputError(f"{where}: {column} is '{text}', not 1 or -1. Repair the line.")
    return int(bool(match[1]))
