"""Check stored records against a fresh computation."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from privtune.lab.records import Record, decode
from privtune.lab.units import Unit

SAMPLE = 3  # units recomputed for each call of Lab.run
SECONDS = 240  # at most this much recorded time for each call
TOLERANCE = 0.002  # where the data, weights, torch and processor are the record's own
DEVIATIONS = 5  # otherwise this many deviations between seeds ...
LEAST_SPREAD = 0.03  # ... and no less than this


def sample(units: list[Unit], records: list[Record], seed: int) -> list[int]:
    """The positions of a seeded sample of units that fits the time allowed."""
    order = sorted(range(len(units)), key=lambda index: random.Random(f"{seed} {units[index].key}").random())
    chosen: list[int] = []
    for index in order:
        seconds = sum(records[each].provenance["seconds"] for each in [*chosen, index])
        if len(chosen) < SAMPLE and seconds <= SECONDS:
            chosen.append(index)
    return chosen


def what_differs(stored: Record, new: Record) -> list[str]:
    """The conditions that two records do not share, any of which sends a seeded run along another path."""
    old, now = stored.provenance, new.provenance
    differing = [name for name in ("data", "weights", "device") if old[name] != now[name]]
    return differing + (["torch"] if old["packages"]["torch"] != now["packages"]["torch"] else [])


def siblings(unit: Unit, units: list[Unit], records: list[Record]) -> list[Record]:
    """The records of the same settings under any seed."""

    def settings(each: Unit) -> dict[str, Any]:
        pairs = each.plain_arguments.items()
        return {k: v for k, v in pairs if "seed" not in k and not (isinstance(v, dict) and "weights" in v)}

    return [record for each, record in zip(units, records, strict=True) if settings(each) == settings(unit)]


def mismatches(stored: Record, new: Record, others: list[Record]) -> Iterator[str]:
    """A sentence for each result that is further from the stored one than the tolerance allows."""
    before, after = dict(_numbers(stored.result)), dict(_numbers(new.result))
    statistical, peers = bool(what_differs(stored, new)), [dict(_numbers(each.result)) for each in others]
    for name in sorted(before.keys() | after.keys()):
        if name not in before or name not in after or before[name].shape != after[name].shape:
            yield f"'{name}' is missing or has another shape"
            continue
        old, now = before[name], after[name]
        scale = np.fmax(1, np.abs(old))
        allowed = TOLERANCE * scale
        if statistical:
            alike = [peer[name] for peer in peers if name in peer and peer[name].shape == old.shape]
            spread = np.std(alike, axis=0, ddof=1) if len(alike) > 1 else 0
            allowed = np.fmax(LEAST_SPREAD * scale, DEVIATIONS * spread)
        wrong = np.flatnonzero((np.abs(old - now) > allowed) | (np.isnan(old) != np.isnan(now)))
        if len(wrong):
            was, got, limit = (values.flat[wrong[0]] for values in (old, now, allowed))
            yield f"'{name}' is stored as {was:.4g} but computes to {got:.4g} (tolerance {limit:.2g})"


def _numbers(result: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each numeric result as an array. A row of booleans counts as its mean, and text is left out."""
    for name, value in decode(result).items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray):
            yield prefix + name, np.array([value.mean()])
        elif not isinstance(value, str):
            try:
                yield prefix + name, np.atleast_1d(np.array(value, dtype=float))
            except (TypeError, ValueError):
                continue
