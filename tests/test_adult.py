import zipfile

import pytest

from privtune import data
from privtune.data import adult
from privtune.errors import InputError, MissingData

# Made-up people, in the UCI files' layout.
ROWS = [
    "31, Private, 120500, Masters, 14, Divorced, Sales, Unmarried, White, Female, 2100, 0, 45, United-States, >50K",
    "58, ?, 98000, 9th, 5, Widowed, ?, Own-child, Black, Male, 0, 1500, 20, Peru, <=50K",
    "23, Local-gov, 301000, HS-grad, 9, Separated, Sales, Husband, Other, Male, 0, 0, 38, ?, <=50K",
]
PLAIN = "\n".join(ROWS) + "\n"
HEADER = (
    "age,workclass,fnlwgt,education,education.num,marital.status,occupation,relationship,race,sex,"
    "capital.gain,capital.loss,hours.per.week,native.country,income\n"
)


def read(folder, text, encoding="utf-8"):
    (folder / "adult").mkdir(exist_ok=True)
    for name in adult.FILES:
        (folder / "adult" / name).write_bytes(text.encode(encoding))
    return data.load("adult", folder)


def test_values(tmp_path):
    people = read(tmp_path, PLAIN)["all"]
    assert people.y.tolist() == [1, 0, 0] * 2
    assert people.x.iloc[1].tolist()[:4] == [58, "?", 98000, "9th"]
    assert people.x.capitalloss.tolist() == [0, 1500, 0] * 2


FORMS = {
    "test file": "|1x3 Cross validator\n" + PLAIN.replace("K\n", "K.\n") + "\n",
    "header": HEADER + PLAIN,
    "other header": HEADER.replace("sex", "Gender").replace("income", "class") + PLAIN,
    "reversed columns": "".join(",".join(line.split(",")[::-1]) + "\n" for line in (HEADER + PLAIN).splitlines()),
    "index column": "," + HEADER + "".join(f"{number},{row}\n" for number, row in enumerate(ROWS)),
    "title and blank rows": "Census, 1994\n\n" + HEADER + PLAIN.replace("\n", "\n,,,\n"),
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "semicolons": PLAIN.replace(", ", ";").replace("120500", "120.500").replace(";45;", ";45,0;"),
    "exponents": PLAIN.replace("98000", "9.8E+04"),
    "tabs": PLAIN.replace(", ", "\t"),
    "quoted": "".join('"' + row.replace(", ", '","') + '"\n' for row in ROWS),
    "case and empty cells": PLAIN.upper().replace("?", ""),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_read_alike(tmp_path, form):
    assert read(tmp_path, FORMS[form]).fingerprint == read(tmp_path, PLAIN).fingerprint


def test_utf16_and_the_official_zip_read_alike(tmp_path):
    expected = read(tmp_path, PLAIN, "utf-16").fingerprint
    with zipfile.ZipFile(tmp_path / "adult" / "adult.zip", "w") as archive:
        for name in adult.FILES:
            archive.writestr(name, PLAIN)
            (tmp_path / "adult" / name).unlink()
    assert data.load("adult", tmp_path).fingerprint == expected


def test_the_fingerprint_notices_one_value(tmp_path):
    assert read(tmp_path, PLAIN.replace("58", "59")).fingerprint != read(tmp_path, PLAIN).fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN[:-30], r"adult\.data, line 3: \d+ values instead of 15"),
        (PLAIN.replace("58", "old"), "line 2: age is 'old'"),
        (PLAIN.replace("58", "#DIV/0!"), "line 2: age is '#DIV/0!'"),
        (PLAIN.replace("31, ", "thirty, "), "line 1: age is 'thirty'"),
        (PLAIN.replace("Masters, ", ""), "line 1: 14 values"),
        (PLAIN.replace(">50K", "rich"), "line 1: income is 'rich'"),
        ("<html>Not found</html>", "no rows"),
        ("", "no rows"),
    ],
)
def test_damage_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_missing_file_is_named_with_where_it_goes_and_where_to_get_it(tmp_path):
    read(tmp_path, PLAIN)
    (tmp_path / "adult" / "adult.test").unlink()
    with pytest.raises(MissingData) as caught:
        data.load("adult", tmp_path)
    assert all(part in str(caught.value) for part in ("adult.test", str(tmp_path / "adult"), adult.REMOTE.url, "quick"))


def test_the_data_folder_is_the_option_then_the_variable_then_the_cache(tmp_path, monkeypatch):
    assert data.data_root(tmp_path / "given").name == "given"
    assert data.data_root().name == "no-data"
    monkeypatch.delenv("PRIVTUNE_DATA")
    assert "privtune" in data.data_root().parts


def test_the_real_files(real_data):
    people = data.load("adult", real_data("adult"))
    assert people.summary()["classes"] == {"<=50K": 37155, ">50K": 11687}
    source, target = adult.domains(people)
    assert (len(source.y), len(target.y)) == (43832, 4153)
    assert source.x[:, :6].mean(dim=0).abs().max() < 1e-4 < target.x[:, :6].mean(dim=0).abs().min()
