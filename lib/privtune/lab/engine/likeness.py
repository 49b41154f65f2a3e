"""How two calls of a function differ."""

from math import log
from typing import Any

Changes = dict[str, tuple[Any, Any]]  # each differing setting's old and new value


def settings(arguments: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Plain arguments under dotted names, such as "setup.width". Weights count only as being given."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, dict) and "weights" not in value:
            flat |= settings(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = "weights" if isinstance(value, dict) else value
    return flat


def changes(old: dict[str, Any], new: dict[str, Any]) -> Changes:
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


def ratio(old: Any, new: Any) -> float | None:
    """How many times larger a positive number, or the last of a list of them, has become."""
    old, new = (each[-1] if isinstance(each, list) and each else each for each in (old, new))
    return new / old if all(type(each) in (int, float) and each > 0 for each in (old, new)) else None


def distance(changed: Changes) -> tuple[int, float, int]:
    """To sort by: changes of kind come before changes of size, and those before changes of seed."""
    ratios = [ratio(*values) for name, values in changed.items() if "seed" not in name]
    return ratios.count(None), sum(abs(log(each)) for each in ratios if each), len(changed)
