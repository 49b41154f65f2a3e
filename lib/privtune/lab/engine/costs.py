"""What a unit would take, judged from the record that is most like it. This runs in the notebook's kernel."""

import json
import timeit
from dataclasses import replace
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import psutil
import torch

from privtune.devices import resolve_device
from privtune.lab.engine.likeness import Changes, ratio
from privtune.lab.engine.locks import uses_workspace
from privtune.lab.engine.options import Options
from privtune.lab.engine.records import Record, Store
from privtune.lab.engine.units import Unit, digest
from privtune.lab.engine.verify import cpu_seconds
from privtune.lab.engine.workers import one_thread
from privtune.lab.handles import DataHandle
from privtune.models import resnet26

# How work grows with arguments of these names, at any depth. Of each group, the one that grew most counts.
REPEATS = (("rows", "train", "support"), ("epochs", "steps", "queries", "budgets"), ("trials",))
SHAPE = {"width": 8, "pixels": 32}  # a change in these is timed on a yardstick network, which has these otherwise
LEDGER = "costs.jsonl"


class NothingLikeIt(Exception):
    """A function has no record at all."""


def lend(unit: Unit, store: Store, options: Options) -> Record:
    """The unit's record or else the nearest, for the notebook to go on with. Its cost is added to the ledger."""
    own = store.find(unit, None)
    if not (found := ({}, own) if own else store.nearest(unit)):
        raise NothingLikeIt(f"{unit.function.__name__} has no record to judge by.")
    changed, record = found
    cost = _cost(unit, record, changed, store, options.device)
    if record.provenance.get("run") == options.run:  # it was computed just now, so the rehearsal has measured it
        cost |= {"seconds": 0, "disk": 0}
    with Path(store.writable, LEDGER).open("a") as ledger:
        print(json.dumps(cost), file=ledger)
    if own or "weights" not in record.result:
        return record
    return replace(record, result=record.result | {"weights": digest(unit.key)})  # each would be another network


def _cost(unit: Unit, record: Record, changed: Changes, store: Store, device: str) -> dict[str, Any]:
    seconds = cpu_seconds(record) * prod(_growth(changed, names) for names in REPEATS)
    shapes = {name.rpartition(".")[2]: values for name, values in changed.items() if ratio(*values)}
    old, new = zip(*(shapes.get(name, (usual, usual)) for name, usual in SHAPE.items()), strict=True)
    if old != new:
        seconds *= yardstick(*new, device) / yardstick(*old, "cpu")
    checkpoints = 2 * unit.arguments.get("trials", 0) if uses_workspace(unit) else 0  # each with its optimiser
    networks = checkpoints + ("weights" in record.result) * (1 + uses_workspace(unit))
    network = _network_bytes(record, store) * _growth(changed, ("width",)) ** 2 if networks else 0
    return {
        "unit": f"{unit.name}/{unit.key}",
        "seconds": seconds,
        "memory": psutil.Process().memory_info().rss + 2 * sum(map(_image_bytes, unit.datasets)) + 4 * network,
        "disk": networks * network,
        "data": [handle.name for handle in unit.datasets if not handle.is_present()],
        "scaled": bool(changed),
        "ignored": [name for name, values in changed.items() if _is_left_out(name, values)],
    }


@cache
def yardstick(width: int, pixels: int, device_name: str) -> float:
    """The seconds that a convolutional network takes over one image. Narrow ones use a processor far less well."""
    device = resolve_device(device_name)
    network = resnet26(width).eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    rows = max(2, (2**14 if device.type == "cpu" else 2**21) // pixels**2)
    images = torch.rand(rows, pixels, pixels, 3, device=device).permute(0, 3, 1, 2)
    with torch.no_grad(), one_thread():
        return min(timeit.repeat(lambda: network(images).cpu(), number=1, repeat=3)) / rows


def _growth(changed: Changes, names: tuple[str, ...]) -> float:
    ratios = (ratio(*values) for name, values in changed.items() if name.rpartition(".")[2] in names)
    return max(filter(None, ratios), default=1.0)


def _is_left_out(name: str, values: tuple[Any, Any]) -> bool:
    """Whether a whole number has changed that the scaling does not know, or cannot use, as from some rows to all."""
    counted = ratio(*values) and any(name.rpartition(".")[2] in names for names in (*REPEATS, SHAPE))
    return not counted and "seed" not in name and int in map(type, values)


def _network_bytes(record: Record, store: Store) -> int:
    """The size of the record's network or, where that is not stored, of the largest one that is."""
    if own := store.find_weights(record.result.get("weights", "")):
        return own.stat().st_size
    return max((path.stat().st_size for folder in store.readable for path in folder.glob("weights/*")), default=0)


def _image_bytes(handle: DataHandle) -> int:
    """What the rows that the handle's options ask for would take as colour images, unless they are loaded."""
    options = dict(handle.options)
    side = options.pop("size", 32)
    return 0 if handle.is_present() else 3 * side**2 * sum(rows for rows in options.values() if type(rows) is int)
