"""What every reader returns."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Part:
    """Inputs (an array, a DataFrame, texts or image files) and the class index of each."""

    x: Any
    y: np.ndarray


@dataclass(frozen=True)
class Data:
    """A parsed data set, as named parts such as "train" and "test"."""

    parts: dict[str, Part]
    classes: tuple[str, ...]

    def __getitem__(self, name: str) -> Part:
        return self.parts[name]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the parsed content: the same for every file form that holds the same rows."""
        digest = hashlib.sha256()
        for name, part in self.parts.items():
            digest.update(name.encode() + part.y.astype("<i8").tobytes())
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
        labels = np.concatenate([part.y for part in self.parts.values()])
        counts = np.bincount(labels, minlength=len(self.classes)).tolist()
        return {
            "rows": len(labels),
            "parts": {name: len(part.y) for name, part in self.parts.items()},
            "classes": dict(zip(self.classes, counts, strict=True)),
            "fingerprint": self.fingerprint,
        }
