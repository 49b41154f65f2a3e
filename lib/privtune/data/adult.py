"""The UCI Adult census data (Becker and Kohavi, 1996; CC BY 4.0)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from privtune.data.base import Data, Part
from privtune.data.files.download import Remote, download
from privtune.data.files.text import column_name, read_lines, read_rows, whole_number
from privtune.errors import InputError

REMOTE = Remote(
    "adult.zip",
    "https://archive.ics.uci.edu/static/public/2/adult.zip",
    "7537312dd56c2b98035880805ce99e68183a30ee468aa5329d6df0fbb3cc21bb",
)
FILES = ("adult.data", "adult.test")
CLASSES = ("<=50K", ">50K")
COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "educationnum", "maritalstatus", "occupation", "relationship"),
    *("race", "sex", "capitalgain", "capitalloss", "hoursperweek", "nativecountry", "income"),
)
NUMERIC = ("age", "fnlwgt", "educationnum", "capitalgain", "capitalloss", "hoursperweek")
_OTHER_NAMES = {"educationalnum": "educationnum", "gender": "sex", "country": "nativecountry"}
_OTHER_NAMES |= dict.fromkeys(("class", "label", "salary", "target"), "income")
_UNKNOWN = ("", "?", "na", "n/a", "nan", "null")


def find(folder: Path) -> list[tuple[Path, str | None]]:
    """The two UCI files, else one CSV of both, else the two inside the official zip."""
    if all((folder / name).is_file() for name in FILES):
        return [(folder / name, None) for name in FILES]
    if (folder / "adult.csv").is_file():
        return [(folder / "adult.csv", None)]
    return [(folder / REMOTE.name, name) for name in FILES if (folder / REMOTE.name).is_file()]


def fetch(folder: Path) -> None:
    download(REMOTE, folder, wanted=" and ".join(name for name in FILES if not (folder / name).is_file()))


def read(folder: Path) -> Data:
    """One part, "all": a DataFrame of the 14 attributes, with text in lower case and "?" for unknown."""
    table = pd.DataFrame([row for path, member in find(folder) for row in _people(path, member)], columns=COLUMNS)
    return Data({"all": Part(table.drop(columns="income"), table.income.to_numpy())}, CLASSES)


def stand_in() -> Data:
    """Generated people. Income favours men, and abroad it depends on hours where at home it depends on schooling."""
    rng, rows = np.random.default_rng(0), 3000
    numbers = {name: rng.normal(size=rows) for name in NUMERIC}
    table = pd.DataFrame({name: rng.choice(["a", "b", "c"], rows) for name in COLUMNS[:-1]})
    abroad, male = rng.random(rows) < 0.3, rng.random(rows) < 0.6
    table = table.assign(
        **{name: (50 + 10 * values).round().astype(int) for name, values in numbers.items()},
        sex=np.where(male, "male", "female"),
        nativecountry=np.where(abroad, "elsewhere", "united-states"),
    )
    merit = np.where(abroad, numbers["hoursperweek"] + 0.3 * numbers["educationnum"], numbers["educationnum"])
    rich = 1.5 * merit + numbers["age"] + 1.2 * male + rng.normal(0, 0.7, rows) > 1.7
    return Data({"all": Part(table, rich.astype(np.int64))}, CLASSES)


@dataclass(frozen=True)
class Domain:
    x: Tensor
    y: Tensor
    male: Tensor


def domains(data: Data) -> tuple[Domain, Domain]:
    """The paper's source (United States) and target (other known countries).

    Country is not an input. Scales and categories come from the source alone, as a provider's would.
    """
    table, labels = data["all"].x, data["all"].y
    home = (table.nativecountry == "united-states").to_numpy()
    abroad = ~home & (table.nativecountry != "?").to_numpy()
    if home.sum() < 10 or abroad.sum() < 10:
        raise InputError("Adult needs rows from the United-States and from other countries. Use the whole UCI files.")
    numbers = table[list(NUMERIC)]
    numbers = (numbers - numbers[home].mean()) / numbers[home].std().replace(0, 1)
    flags = pd.get_dummies(table.drop(columns=[*NUMERIC, "nativecountry"]))
    x = torch.tensor(pd.concat([numbers, flags.loc[:, flags[home].any()]], axis=1).to_numpy(np.float32)).contiguous()
    y, male = torch.tensor(labels), torch.tensor((table.sex == "male").to_numpy())
    source, target = (Domain(x[rows], y[rows], male[rows]) for rows in map(torch.tensor, (home, abroad)))
    return source, target


def _people(path: Path, member: str | None) -> Iterator[list[str | int]]:
    where, positions, count = f"{path}{f' ({member})' if member else ''}", list(range(len(COLUMNS))), 0
    for line, cells in read_rows(read_lines(path, member), _starts_table, where):
        if header := _header(cells):
            positions = header
            continue
        if cells[0].startswith("|") and not any(cells[1:]):  # adult.test's first line, where the two files were joined
            continue
        if len(cells) <= max(positions):
            raise InputError(
                f"{where}, line {line}: {len(cells)} values instead of 15. Repair the line, or get the file again."
            )
        try:
            yield [_value(name, cells[position]) for name, position in zip(COLUMNS, positions, strict=True)]
        except ValueError as error:
            raise InputError(f"{where}, line {line}: {error}. Repair the line, or get the file again.") from None
        count += 1
    if not count:
        raise InputError(f"{where} has no rows of Adult's 15 columns. Replace it with the file from {REMOTE.url}.")


def _starts_table(cells: list[str]) -> bool:
    """A header, or a person. A damaged first row must count too, or it would be skipped as a title."""
    return bool(_header(cells)) or (len(cells) >= 8 and sum(cell[:1].isdigit() for cell in cells) >= 3)


def _header(cells: list[str]) -> list[int]:
    """Where each column is, if `cells` is a header."""
    if cells[0][:1].isdigit():
        return []
    names = [_OTHER_NAMES.get(name, name) for name in map(column_name, cells)]
    return [names.index(name) for name in COLUMNS] if set(COLUMNS) <= set(names) else []


def _value(name: str, text: str) -> str | int:
    if name in NUMERIC:
        if text.isdecimal():
            return int(text)
        # Every number here is whole, so three digits after a mark are thousands, and zeros are decimals.
        if re.fullmatch(r"\d{1,3}([,.'\s]\d{3})+", text) and name in ("fnlwgt", "capitalgain", "capitalloss"):
            return int(re.sub(r"\D", "", text))
        if (number := whole_number(text)) is not None:
            return number
        raise ValueError(f"{name} is '{text}', not a whole number")
    if name == "income":
        if (label := text.upper().replace(" ", "").rstrip(".")) not in CLASSES:
            raise ValueError(f"income is '{text}', not <=50K or >50K")
        return CLASSES.index(label)
    value = "?" if text.lower() in _UNKNOWN else text.lower()
    if name == "sex" and value not in ("male", "female"):
        raise ValueError(f"sex is '{text}', not Male or Female")
    return value
