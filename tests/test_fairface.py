import io
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from privtune import data
from privtune.errors import InputError, MissingData

LABELS = (
    "file,age,gender,race,service_test\n{0}/1.jpg,3-9,Male,East Asian,True\n{0}/9.jpg,0-2,Male,White,True\n"
    "{0}/2.jpg,10-19,Female,Latino_Hispanic,False\n{0}/3.jpg,more than 70,Female,Black,False\n"
)
EXPECTED = {"age": [1, 2, 8], "gender": [0, 1, 1], "race": [0, 5, 2]}


def picture(number):
    Image.new("RGB", (20, 20), (60 * number,) * 3).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.fixture
def folder(tmp_path):
    """The official form, whose label files list an image that is not there."""
    (folder := tmp_path / "fairface").mkdir()
    with zipfile.ZipFile(folder / "fairface-img-margin025-trainval.zip", "w") as archive:
        for split in ("train", "val"):
            (folder / f"fairface_label_{split}.csv").write_text(LABELS.format(split))
            for number in (3, 1, 2):
                archive.writestr(f"{split}/{number}.jpg", picture(number))
    return folder


def check(folder):
    faces = data.load("fairface", folder.parent, size=8)
    for part in faces.parts.values():
        assert {name: labels.tolist() for name, labels in part.attributes.items()} == EXPECTED
        assert part.x.shape == (3, 8, 8, 3) and part.x[:, 0, 0, 0].tolist() == [60, 120, 180]
    return faces.fingerprint


def test_the_zip_its_folders_and_the_parquet_read_alike(folder):
    expected, archive = check(folder), next(folder.glob("*.zip"))
    shutil.unpack_archive(archive, archive.with_suffix(""))
    archive.unlink()
    assert check(folder) == expected
    shutil.rmtree(folder), folder.mkdir()
    table = pa.table({"image": [{"bytes": picture(number)} for number in (1, 2, 3)], **EXPECTED})
    for split in ("train", "validation"):
        parquet.write_table(table, folder / f"{split}-00000-of-00001-abc.parquet")
    assert check(folder) == expected


@pytest.mark.parametrize(
    ("child", "teen"),
    [
        ("03-Sep", "Oct-19"),
        ("9-Mar", "19-Oct"),
        ("2024-03-09", "2019-10-01"),
        ("3/9/2024", "10/19/2024"),
        ("03. Sep", "Okt 19"),
    ],
)
def test_ages_that_a_spreadsheet_made_into_dates(folder, child, teen):
    text = LABELS.format("val").replace("3-9", child).replace("10-19", teen).replace("more than 70", "70+")
    text = text.replace(",", ";").replace("Latino_", "latino ").replace("val/", "val\\")
    (folder / "fairface_label_val.csv").write_text("Faces\n" + text, "utf-8-sig")
    assert check(folder)


def test_damage_is_named(folder):
    with pytest.raises(InputError, match="3 labelled train images, and 4 are needed"):
        data.load("fairface", folder.parent, train=4)
    (folder / "fairface_label_val.csv").write_text(LABELS.format("val").replace("Black", "Blck"))
    with pytest.raises(InputError, match="line 5: race is 'Blck'"):
        check(folder)
    next(folder.glob("*.zip")).write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="cut short or damaged"):
        check(folder)
    (folder / "fairface_label_val.csv").unlink()
    with pytest.raises(MissingData, match=r"fairface_label_val\.csv"):
        check(folder)


def test_the_real_sample(real_data):
    faces = data.load("fairface", real_data("fairface"), size=16, train=50, validation=2)
    assert np.stack(list(faces["validation"].attributes.values())).T.tolist() == [[1, 0, 0], [6, 1, 0]]
