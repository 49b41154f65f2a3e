"""Records on disk: one JSON file for each finished unit."""

import base64
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from privtune.errors import InputError
from privtune.exact import Exact
from privtune.files import write_atomically
from privtune.lab.engine.likeness import Changes, changes, distance, settings
from privtune.lab.engine.locks import lock
from privtune.lab.engine.units import Unit, digest

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """A unit's result, in the plain form of `encode`, and how it was made."""

    result: dict[str, Any]
    provenance: dict[str, Any]
    checksum: str

    @property
    def intact(self) -> bool:
        return self.checksum == checksum(self.result)


def checksum(result: dict[str, Any]) -> str:
    return digest(json.dumps(result, sort_keys=True))


def encode(value: Any) -> Any:
    """A result as JSON values: floats to six figures unless `Exact`, and a row of booleans packed as base64."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray) and value.dtype == bool and value.ndim == 1:
        return {"bits": len(value), "base64": base64.b64encode(np.packbits(value).tobytes()).decode()}
    if isinstance(value, np.ndarray | np.generic):
        return encode(value.tolist())
    if isinstance(value, dict):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [encode(item) for item in value]
    if isinstance(value, Exact):
        return float(value)
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    raise InputError(f"A unit returned a {type(value).__name__}. Return numbers, text, lists, dicts or arrays.")


def decode(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"bits", "base64"}:
        packed = np.frombuffer(base64.b64decode(value["base64"]), np.uint8)
        return np.unpackbits(packed, count=value["bits"]).astype(bool)
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    return [decode(item) for item in value] if isinstance(value, list) else value


class Store:
    """Finds records in any of the `readable` results folders, and writes them to `writable`."""

    def __init__(self, readable: list[Path], writable: Path) -> None:
        self.readable, self.writable = readable, writable
        self._calls: dict[str, list[tuple[dict[str, Any], Record]]] = {}

    def find(self, unit: Unit, data: dict[str, str] | None) -> Record | None:
        """The unit's record, if it was made from the data with these fingerprints (None: from any)."""
        for folder in self.readable:
            for path in (_path(folder, unit), _path(folder, unit, data)):
                record = read_record(path)
                if record and (data is None or record.provenance["data"] == data):
                    return record
        return None

    def save(self, unit: Unit, record: Record, *, replace: bool) -> Record:
        """Store `record`, and return the one to use.

        Unless told to `replace` them, others stay: one that another run has stored meanwhile is returned, and one
        made from other data gets this one beside it.
        """
        path, data = _path(self.writable, unit), record.provenance["data"]
        with lock(self.writable, "records"):
            if replace:
                _path(self.writable, unit, data).unlink(missing_ok=True)
            elif first := self.find(unit, data):
                return first
            elif read_record(path):
                path = _path(self.writable, unit, data)
            head = {"format": FORMAT, "unit": unit.name, "arguments": unit.plain_arguments}
            write_atomically(path, _dump({**head, **vars(record)}))
        return record

    def nearest(self, unit: Unit) -> tuple[Changes, Record] | None:
        """The record whose arguments are most like the unit's, and how they differ.

        It is of this function, or of the same code in another notebook, of which this one may be a copy.
        """
        if unit.name not in self._calls:
            patterns = (f"records/{unit.name}/*.json", f"records/*.{unit.function.__name__}/*-{unit.source}.json")
            paths = {path for folder in self.readable for pattern in patterns for path in folder.glob(pattern)}
            whole = ((path, record) for path in sorted(paths) if (record := read_record(path)))
            self._calls[unit.name] = [(settings(json.loads(p.read_bytes())["arguments"]), r) for p, r in whole]
        wanted = settings(unit.plain_arguments)
        found = [(changes(stored, wanted), record) for stored, record in self._calls[unit.name]]
        return min(found, key=lambda each: distance(each[0]), default=None)

    def earlier_version(self, unit: Unit) -> Path | None:
        """The newest record of the same call that another version of the function made."""
        paths = (self.writable / "records" / unit.name).glob(f"{unit.key}-{'?' * len(unit.source)}.json")
        return max((path for path in paths if read_record(path)), key=lambda p: p.stat().st_mtime, default=None)

    def adopt(self, unit: Unit, earlier: Path) -> None:
        earlier.replace(_path(self.writable, unit))

    def find_weights(self, name: str) -> Path | None:
        paths = (folder / kind / f"{name}.safetensors" for folder in self.readable for kind in ("weights", "cache"))
        return next((path for path in paths if path.exists()), None)

    def save_weights(self, name: str, content: bytes, *, publish: bool) -> Path:
        path = self.writable / ("weights" if publish else "cache") / f"{name}.safetensors"
        write_atomically(path, content)
        return path


def read_record(path: Path) -> Record | None:
    """The record at `path`, or None if it is absent or was cut short."""
    try:
        content = json.loads(path.read_bytes())
        newer = content["format"] > FORMAT
        if not newer:
            return Record(dict(content["result"]), {"data": {}} | content["provenance"], content["checksum"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    raise InputError(
        f"{path} has record format {content['format']}, and this privtune reads up to {FORMAT}. "
        "Upgrade privtune, or choose another folder with --out."
    )


def _path(folder: Path, unit: Unit, data: dict[str, str] | None = None) -> Path:
    variant = f".{digest(json.dumps(data, sort_keys=True))[:8]}" if data else ""
    return folder / "records" / unit.name / f"{unit.key}-{unit.source}{variant}.json"


def _dump(content: dict[str, Any]) -> str:
    """JSON with one line for each argument, result and provenance entry, so that diffs stay readable."""

    def entry(value: Any) -> str:
        if not isinstance(value, dict) or not value:
            return json.dumps(value)
        return "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n }"

    return "{\n" + ",\n".join(f" {json.dumps(k)}: {entry(v)}" for k, v in content.items()) + "\n}\n"
