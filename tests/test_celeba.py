"""CelebA's forms, on generated images and labels."""

import io
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

from privtune import data
from privtune.data import celeba
from privtune.errors import InputError

NAMES = ["Bald", "Eyeglasses", "Gray_Hair", "Male", "Young"]
VALUES = [[1 if number >> bit & 1 else -1 for bit in (3, 1, 2, 0, 3)] for number in range(7)]
PARTITION = {1: 0, 2: 0, 3: 0, 4: 0, 5: 1, 6: 2}
OFFICIAL = f"6\r\n{' '.join(NAMES)} \r\n" + "".join(
    f"{number:06}.jpg {' '.join(f'{value:2}' for value in VALUES[number])}\r\n" for number in PARTITION
)
KAGGLE = f"image_id,{','.join(NAMES)}\n" + "".join(
    f"{number:06}.jpg,{','.join(map(str, VALUES[number]))}\n" for number in PARTITION
)


def picture(number):
    """A portrait whose central square has the grey level 30 x number, between white bands."""
    image = Image.new("RGB", (16, 96), "white")
    image.paste((30 * number,) * 3, (0, 16, 16, 80))
    image.save(file := io.BytesIO(), "JPEG", quality=100)
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "celeba").mkdir()
    (folder / "list_attr_celeba.txt").write_bytes(OFFICIAL.encode())
    (folder / "list_eval_partition.txt").write_text("".join(f"{n:06}.jpg {part}\n" for n, part in PARTITION.items()))
    with zipfile.ZipFile(folder / "img_align_celeba.zip", "w") as archive:
        archive.writestr("__MACOSX/img_align_celeba/._000001.jpg", "")
        for number in reversed(PARTITION):
            archive.writestr(f"img_align_celeba/{number:06}.jpg", picture(number))
    return folder


def numbers(folder, **counts):
    """The images in each part, after checking that each is cropped and has its own labels."""
    found = []
    for part in data.load("celeba", folder.parent, size=4, **counts).parts.values():
        assert part.x.dtype == np.uint8 and part.x.shape[1:] == (4, 4, 3)
        shown = part.x[:, 0, 0, 0] // 30
        assert (part.x == 30 * shown[:, None, None, None]).all()
        for bit, name in enumerate(["gender", "eyeglasses", "gray_hair"]):
            assert (part.attributes[name] == shown >> bit & 1).all()
        found.append(shown.tolist())
    return found


def test_the_official_zipped_and_kaggle_forms_read_alike(folder):
    expected = [[1, 2, 3, 4], [5]]
    assert numbers(folder) == expected
    shutil.make_archive(folder / "list_attr_celeba", "zip", folder, "list_attr_celeba.txt")
    (folder / "list_attr_celeba.txt").unlink()
    assert numbers(folder) == expected
    shutil.unpack_archive(folder / "img_align_celeba.zip", folder / "img_align_celeba")
    for path in folder.glob("*.*"):
        path.unlink()
    (folder / "list_attr_celeba.csv").write_text(KAGGLE)
    (folder / "list_eval_partition.csv").write_text(
        "partition,image_id\n" + "".join(f"{part},{n:06}.jpg\n" for n, part in PARTITION.items())
    )
    assert numbers(folder) == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffFaces\n\n" + KAGGLE.replace(",", ";").replace("-1", "-1,0"),
        KAGGLE.replace(",-1", ",-1.00E+00").replace(",1", ",1E+00"),
        KAGGLE.replace("-1", "0").replace("image_id", ""),
        "".join(f"{row - 1 if row else ''},{line}\n" for row, line in enumerate(KAGGLE.splitlines())),
        "\n".join([KAGGLE.splitlines()[0].upper(), *KAGGLE.splitlines()[:0:-1]]),
    ],
    ids=["spreadsheet", "exponents", "zeros", "index column", "reversed"],
)
def test_labels_that_were_saved_again(folder, text):
    (folder / "list_attr_celeba.txt").unlink()
    (folder / "list_attr_celeba.csv").write_text(text, "utf-8")
    assert numbers(folder) == [[1, 2, 3, 4], [5]]


def test_counts_that_fit_in_the_training_partition_split_it_by_index(folder):
    assert numbers(folder, train=2, validation=2) == [[1, 2], [3, 4]]
    assert numbers(folder, train=4, validation=1) == [[1, 2, 3, 4], [5]]
    assert numbers(folder, train=2) == [[1, 2], [5]]
    (folder / "list_eval_partition.txt").unlink()  # now all six are a sample of the official training partition
    assert numbers(folder, train=4, validation=2) == [[1, 2, 3, 4], [5, 6]]
    assert numbers(folder) == [[1, 2, 3, 4, 5, 6], []]
    with pytest.raises(InputError, match="2 validation images, and 3 are needed"):
        numbers(folder, train=4, validation=3)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("list_attr_celeba.txt", OFFICIAL.replace("000002.jpg -1", "000002.jpg"), "line 4: 5 values where 6"),
        ("list_attr_celeba.txt", OFFICIAL.replace("000002.jpg -1  1", "000002.jpg -1  7"), "Eyeglasses is '7'"),
        ("list_attr_celeba.txt", OFFICIAL[: OFFICIAL.index("000004")], "no row for image 000004"),
        ("list_attr_celeba.txt", OFFICIAL.replace("Male", "Sex"), r"needs the columns Male\."),
        ("list_attr_celeba.txt", "<!DOCTYPE html>", "web page"),
        ("img_align_celeba.zip", "<!DOCTYPE html>", "web page"),
        ("list_eval_partition.txt", "000001.jpg 0\n000002.jpg 5\n", "line 2: expected an image and 0, 1 or 2"),
    ],
)
def test_damage_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content.encode())
    with pytest.raises(InputError, match=cause):
        numbers(folder)


def test_the_stand_in_shows_every_attribute_and_two_are_rare():
    train, validation = celeba.stand_in(size=16, train=200, validation=100).parts.values()

    def features(part):
        return np.c_[part.x.mean((1, 2)), part.x.mean((1, 3)).std(1)]

    for name, share in {"gender": 0.5, "eyeglasses": 0.25, "gray_hair": 0.2}.items():
        assert validation.attributes[name].mean() == share
        model = LogisticRegression(max_iter=1000).fit(features(train), train.attributes[name])
        assert model.score(features(validation), validation.attributes[name]) > 0.95


def test_every_attribute_is_read_by_its_name_in_any_order(folder):
    with pytest.raises(InputError, match="needs the columns 5_O_Clock_Shadow, Arched"):
        data.load("celeba", folder.parent, size=4, every=True)
    names = sorted("Male" if name == "gender" else name.title() for name in celeba.EVERY_ATTRIBUTE)
    values = np.random.default_rng(0).choice([-1, 1], (6, 40))
    rows = (f"{number:06}.jpg {' '.join(map(str, row))}" for number, row in enumerate(values, 1))
    (folder / "list_attr_celeba.txt").write_text("\n".join(["6", " ".join(names), *rows]))
    found = data.load("celeba", folder.parent, size=4, every=True)["train"].attributes
    for name, column in zip(names, values.T, strict=True):
        assert found["gender" if name == "Male" else name.lower()].tolist() == (column[:4] == 1).tolist()
    assert list(found) == list(celeba.stand_in(16, 20, 20, every=True)["train"].attributes)
