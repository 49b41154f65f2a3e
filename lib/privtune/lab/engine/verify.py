"""Check stored records against a fresh computation."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from privtune.lab.engine.records import Record, decode
from privtune.lab.engine.units import Unit

SAMPLE = 3  # at most this many units of each function
SECONDS = 50  # of recorded time for each sample
GPU_SECOND = 4  # seconds on a CPU, going by the face networks that were recorded on both
TOLERANCE = 0.002  # where the data, weights, torch and processor are the record's own
PROBE_TOLERANCE = 0.01  # but a probe whitens, which can magnify the last bits of an embedding
DEVIATIONS = 5  # otherwise this many deviations between seeds ...
LEAST_SPREAD = 0.03  # ... and no less than this
OPENING = 5  # the trials of a search that are run again: its random ones, which no result has steered
CHOICES = ("recipe", "adversary", "mix", "layer_queries")  # what a search chose, which another path may not

Stored = tuple[Unit, Record]


def samples(pool: list[tuple[Unit, Record, float | None]], seed: str) -> list[Stored]:
    """A sample of the units that can run at once, and one of the functions that have no such unit.

    Each unit comes with the seconds that training its lost networks would add, or None if it has them all.
    """
    ready = [(unit, record) for unit, record, retraining in pool if retraining is None]
    covered = {unit.name for unit, _ in ready}
    others = [
        (unit, _timed(record, record.provenance["seconds"] + retraining))
        for unit, record, retraining in pool
        if retraining is not None and unit.name not in covered
    ]
    return sample(ready, seed) + sample(others, seed)


def cpu_seconds(record: Record) -> float:
    return record.provenance["seconds"] * (GPU_SECOND if record.provenance["device"].startswith("cuda") else 1)


def from_scratch(record: Record, maker: Record) -> Record:
    """`record`, timed for a CPU with no checkpoint to resume from. `maker` is the slowest with the same weights."""
    return _timed(record, max(cpu_seconds(record), cpu_seconds(maker)))


def _timed(record: Record, seconds: float) -> Record:
    return replace(record, provenance=record.provenance | {"seconds": seconds})


def sample(stored: list[Stored], seed: str) -> list[Stored]:
    """A seeded sample that fits the time allowed, taking the functions in turn. If none fits, it is the quickest."""
    turns: Counter[str] = Counter()
    ranked = []
    for unit, record in sorted(stored, key=lambda each: random.Random(f"{seed} {each[0].key}").random()):
        if record.provenance["seconds"] <= SECONDS and turns[unit.name] < SAMPLE:
            turns[unit.name] += 1
            ranked.append((turns[unit.name], unit, record))
    chosen: list[Stored] = []
    for _, unit, record in sorted(ranked, key=lambda each: each[0]):
        if sum(each.provenance["seconds"] for _, each in [*chosen, (unit, record)]) <= SECONDS:
            chosen.append((unit, record))
    return chosen or sorted(stored, key=lambda each: each[1].provenance["seconds"])[:1]


def opening(unit: Unit, record: Record) -> Stored:
    """A search cut to its first trials, since a longer one begins as a shorter one does. Other units stay whole."""
    table = record.result.get("table")
    if "trials" not in unit.arguments or not table or table["status"][:OPENING].count("ok") < 3:
        return unit, record
    cut = {name: column[:OPENING] for name, column in table.items() if name != "on_front"}
    seconds = record.provenance["seconds"] * OPENING / len(table["status"]) / 2  # they are short trials
    return (
        replace(unit, arguments=unit.arguments | {"trials": min(OPENING, unit.arguments["trials"])}),
        _timed(replace(record, result={"table": cut}), seconds),
    )


def what_differs(stored: Record, new: Record) -> list[str]:
    """The conditions that two records do not share, any of which sends a seeded run along another path."""
    old, now = stored.provenance, new.provenance
    differing = [name for name in ("data", "weights", "device") if old[name] != now[name]]
    return differing + (["torch"] if old["packages"]["torch"] != now["packages"]["torch"] else [])


def siblings(unit: Unit, stored: list[Stored]) -> list[Record]:
    """The records of the same settings under any seed."""

    def settings(each: Unit) -> dict[str, Any]:
        pairs = each.plain_arguments.items()
        return {k: v for k, v in pairs if "seed" not in k and not (isinstance(v, dict) and "weights" in v)}

    return [record for each, record in stored if each.name == unit.name and settings(each) == settings(unit)]


def mismatches(stored: Record, new: Record, others: list[Record]) -> Iterator[str]:
    """A sentence for each result that is further from the stored one than the tolerance allows."""
    before, after = dict(_numbers(stored.result)), dict(_numbers(new.result))
    statistical, peers = bool(what_differs(stored, new)), [dict(_numbers(each.result)) for each in others]
    for name in sorted(before.keys() | after.keys()):
        if name == "table.on_front" or (statistical and name.partition(".")[0] in CHOICES):
            continue
        if name not in before or name not in after or before[name].shape != after[name].shape:
            yield f"'{name}' is missing or has another shape"
            continue
        old, now = before[name], after[name]
        between_rows = 0.0
        if statistical and name.startswith("table."):  # any one trial may collapse on another path
            both = np.isfinite(old) & np.isfinite(now)
            if not both.any():
                continue
            between_rows, old, now = old[both].std(), old[both].mean(keepdims=True), now[both].mean(keepdims=True)
        scale = np.fmax(1, np.abs(old))
        allowed = (PROBE_TOLERANCE if name.startswith("table.probe_") else TOLERANCE) * scale
        if statistical:
            alike = [peer[name] for peer in peers if name in peer and peer[name].shape == old.shape]
            spread = np.std(alike, axis=0, ddof=1) if len(alike) > 1 else 0
            allowed = np.fmax(LEAST_SPREAD * scale, np.fmax(DEVIATIONS * spread, between_rows))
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
