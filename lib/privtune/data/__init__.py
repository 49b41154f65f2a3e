"""Readers, downloads and stand-ins: one module a data set.

Each module has `find(folder)`, which lists its files or nothing, `fetch(folder)`, `read(folder, ...)` and
`stand_in(...)`. The last two take the same options and return `Data`.
"""

import os
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from platformdirs import user_cache_path

from privtune.data.base import Data, Part
from privtune.errors import InputError

__all__ = ["NAMES", "Data", "Part", "data_root", "is_present", "load", "reader"]

NAMES = ("adult", "amazon", "celeba", "cifar10", "cifar10c", "fairface", "mhpo_runs", "visda")


def reader(name: str) -> ModuleType:
    if name not in NAMES:
        raise InputError(f"Unknown data set '{name}'. Choose from: {', '.join(NAMES)}.")
    return import_module(f"privtune.data.{name}")


def data_root(given: str | Path | None = None) -> Path:
    """The folder with a subfolder for each data set: `given`, else PRIVTUNE_DATA, else the user's cache."""
    root = Path(given or os.environ.get("PRIVTUNE_DATA") or user_cache_path("privtune")).expanduser().resolve()
    if root.is_file():
        raise InputError(f"{root} is a file. Name the folder that has a subfolder for each data set.")
    return root


def is_present(name: str, root: str | Path | None = None) -> bool:
    return bool(reader(name).find(data_root(root) / name))


def load(name: str, root: str | Path | None = None, **options: Any) -> Data:
    """Read a data set, after downloading it if it is not there."""
    if not is_present(name, root):
        reader(name).fetch(data_root(root) / name)
    return reader(name).read(data_root(root) / name, **options)
