"""What every reader returns."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Part:
    """Inputs (an array, a DataFrame, texts or image files) and the class index of each.

    Where rows have several labels, `attributes` holds them all, and `y` is one of them.
    """

    x: Any
    y: np.ndarray
    attributes: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Data:
    """A parsed data set, as named parts such as "train" and "test"."""

    parts: dict[str, Part]
    classes: tuple[str, ...]
    attributes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the classes of each

    def __getitem__(self, name: str) -> Part:
        return self.parts[name]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the parsed content: the same for every file form that holds the same rows."""
        digest = hashlib.sha256()
        for name, part in self.parts.items():
            digest.update(name.encode())
            for labels in (part.y, *part.attributes.values()):
                digest.update(labels.astype("<i8").tobytes())
            if isinstance(part.x, np.ndarray):
                for start in range(0, len(part.x), 1000):
                    digest.update(part.x[start : start + 1000].tobytes())
            elif isinstance(part.x, pd.DataFrame):
                digest.update(part.x.to_csv(index=False, lineterminator="\n").encode())
            else:
                # Image files count by name and size, because hashing gigabytes would delay every notebook.
                for item in part.x:
                    text = f"{item.name} {item.stat().st_size}" if isinstance(item, Path) else item
                    digest.update(text.encode() + b"\n")
        return digest.hexdigest()[:16]

    def summary(self) -> dict[str, Any]:
        def counted(labels: list[np.ndarray], classes: tuple[str, ...]) -> dict[str, int]:
            return dict(zip(classes, np.bincount(np.concatenate(labels), minlength=len(classes)).tolist(), strict=True))

        parts = self.parts.values()
        return {
            "rows": sum(len(part.y) for part in parts),
            "parts": {name: len(part.y) for name, part in self.parts.items()},
            "classes": counted([part.y for part in parts], self.classes),
            **{
                name: counted([part.attributes[name] for part in parts], each) for name, each in self.attributes.items()
            },
            "fingerprint": self.fingerprint,
        }
