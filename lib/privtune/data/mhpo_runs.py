"""The leakage paper's authors' own searches, one row a checkpoint (MaloPerez/MHPO-Privacy; MIT)."""

from pathlib import Path

import numpy as np
import pandas as pd

from privtune.data.base import Data, Part
from privtune.data.files.download import Remote, download
from privtune.errors import InputError

_COMMIT = "e315f2bda5ed00da4058d86ba41712e9d360cb01"
REMOTE = Remote(
    "hpo_dataset.csv",
    f"https://raw.githubusercontent.com/MaloPerez/MHPO-Privacy/{_COMMIT}/pareto/hpo_dataset.csv",
    None,
)
HEADS = ("Linear", "CosFace", "ArcFace")
_NUMBERS = {"budget": "budget", "batch_size": "batch_size", "weight_decay": "weight_decay", "lr": "learning_rate"}
_NUMBERS |= {"MA": "accuracy", "PR": "risk"}
_NAMES = {"dataset": "faces", "architecture": "body", "main_task": "main", "sensitive_task": "private"}
_NAMES |= {"config_hash": "configuration", "head": "head", "loss": "loss", "optimizer": "optimizer"}
_OURS = {  # their words for things
    "body": {"Baseline": "VGG16", "IR_SE_50": "IR-SE-50"},
    "head": {"Baseline": "Linear"} | dict(zip(HEADS, HEADS, strict=True)),
    "loss": {"Focal": "focal", "CrossEntropy": "cross-entropy"},
    "optimizer": {"Adam": "Adam", "SGD": "SGD"},
}


def find(folder: Path) -> list[Path]:
    return [path for path in [folder / REMOTE.name] if path.is_file()]


def fetch(folder: Path) -> None:
    download(REMOTE, folder, wanted=REMOTE.name)


def read(folder: Path) -> Data:
    """One part, "all": a DataFrame in the words of our own trials. Its classes are the heads."""
    path = folder / REMOTE.name
    try:
        types = dict.fromkeys(_NAMES, str) | dict.fromkeys(_NUMBERS, float)
        table = pd.read_csv(path, usecols=list(types), dtype=types)[list(types)].dropna(how="all")
    except ValueError as error:
        raise InputError(f"{path} is not the authors' file ({error}). Get it again from {REMOTE.url}.") from None
    table = table.rename(columns=_NAMES | _NUMBERS)
    table = table.assign(**{name: table[name].map(words) for name, words in _OURS.items()})
    if table.empty or table.isna().any(axis=None) or np.isinf(table.select_dtypes("number")).any(axis=None):
        raise InputError(f"{path} has no rows, or an empty or unknown value. Get it again from {REMOTE.url}.")
    for task in ("main", "private"):
        table[task] = table[task].str.lower().replace("male", "gender")
    return _data(table.reset_index(drop=True))


def stand_in() -> Data:
    """Generated searches, in which weight decay alone lowers the risk, and one run in five learns nothing."""
    rng, rows = np.random.default_rng(0), 120
    decay, dead = rng.uniform(-6, -1, rows), rng.random(rows) < 0.2
    table = pd.DataFrame(
        {
            "faces": "FairFace",
            "body": "VGG16",
            "main": np.repeat(["gender", "age"], rows // 2),
            "private": "race",
            "configuration": [f"{number:06x}" for number in range(rows)],
            "head": rng.choice(HEADS, rows),
            "loss": rng.choice(["focal", "cross-entropy"], rows),
            "optimizer": rng.choice(["Adam", "SGD"], rows),
            "budget": rng.choice([40.0, 120.0], rows),
            "batch_size": rng.integers(30, 101, rows).astype(float),
            "weight_decay": 10**decay,
            "learning_rate": 10 ** rng.uniform(-4, -1, rows),
            "accuracy": np.where(dead, 0.3, rng.uniform(0.8, 0.9, rows)),
            "risk": np.where(dead, 0, 0.05 - 0.04 * decay + rng.normal(0, 0.01, rows)),
        }
    )
    return _data(table)


def _data(table: pd.DataFrame) -> Data:
    return Data({"all": Part(table, table["head"].map(HEADS.index).to_numpy())}, HEADS)
