"""Small stand-ins for large arguments. A unit is sent the handle, and loads the content where it runs."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from privtune import data


@dataclass(frozen=True)
class DataHandle:
    """A data set with its reader's options. Without a `root` it is the stand-in."""

    name: str
    root: Path | None
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def stand_in(self) -> bool:
        return self.root is None

    def is_present(self) -> bool:
        return self.stand_in or data.is_present(self.name, self.root)

    def load(self) -> data.Data:
        """The parsed data, downloaded if need be and read once a process."""
        return _load(self)

    def __repr__(self) -> str:
        return f"<{self.name}{' stand-in' if self.stand_in else ''}>"


@lru_cache(maxsize=4)
def _load(handle: DataHandle) -> data.Data:
    if handle.stand_in:
        return data.reader(handle.name).stand_in(**dict(handle.options))
    return data.load(handle.name, handle.root, **dict(handle.options))


@dataclass(frozen=True)
class Weights:
    """The network that a unit trained, named by the hash in that unit's record."""

    digest: str
    path: Path | None = None  # set just before a unit needs the file

    def load_into(self, model: nn.Module) -> nn.Module:
        if self.path is None:
            raise RuntimeError("Pass weights to a unit through lab.run, or get their file with lab.weights.")
        model.load_state_dict(load_file(self.path))
        return model.eval()

    def __repr__(self) -> str:
        return f"<weights {self.digest}>"
