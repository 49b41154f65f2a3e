"""Read a notebook's sizes without running the notebook."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import nbformat

from privtune.data.corruptions import CORRUPTIONS
from privtune.data.shifts import DEVELOPMENT


def read_sizes(notebook: Path, profile: str) -> dict[str, Any]:
    """The settings for `profile`, from running the cell that calls `lab.sizes` on its own."""
    source = next(cell.source for cell in nbformat.read(notebook, 4).cells if "lab.sizes(" in cell.source)
    names: dict[str, Any] = {"lab": SimpleNamespace(sizes=dict), "CORRUPTIONS": CORRUPTIONS, "DEVELOPMENT": DEVELOPMENT}
    exec(source, names)
    return names["size"][profile]
