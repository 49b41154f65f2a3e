"""Check stored records against a fresh computation."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from privtune.lab.engine.likeness import settings
from privtune.lab.engine.records import Record, decode
from privtune.lab.engine.units import Unit

SAMPLE = 3  # at most this many units of each function
SECONDS = 50  # of recorded time for each sample
GPU_SECOND = 4  # seconds on a CPU, going by the face networks that were recorded on both
TOLERANCE = 0.002  # where the data, weights, torch and processor are the record's own
PROBE_TOLERANCE = 0.01  # but a probe whitens, which can magnify the last bits of an embedding
DEVIATIONS = 5  # otherwise this many deviations between seeds ...
ENOUGH = 5  # ... which this many records measure well enough
LEAST_SPREAD = 0.02  # where none do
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


def arithmetic(record: Record) -> tuple[str, str]:
    return record.provenance["device"], record.provenance["packages"]["torch"]


def what_differs(stored: Record, new: Record, proven: set[tuple[str, str]]) -> list[str]:
    """The conditions that two records do not share, any of which sends a seeded run along another path.

    A processor and torch in `proven` count as ours, whatever their names: we have repeated a training to the bit.
    """
    differing = [name for name in ("data", "weights") if stored.provenance[name] != new.provenance[name]]
    if stored.result.get("epsilon_spent"):  # no seed repeats a private holder's noise
        differing.append("noise")
    if arithmetic(stored) in proven:
        return differing
    pairs = zip(("device", "torch"), arithmetic(stored), arithmetic(new), strict=True)
    return differing + [name for name, old, now in pairs if old != now]


def mismatches(unit: Unit, old: Record, new: Record, others: list[Stored] | None) -> Iterator[str]:
    """A sentence for each result that is not as stored. After a run along another path, `others` give the spread."""
    before, after = dict(_leaves(old.result)), dict(_leaves(new.result))
    kin = [(each, dict(_leaves(record.result))) for each, record in others or [] if each.name == unit.name]
    by_setting: dict[str, list[dict[str, np.ndarray]]] = {_but_for_seeds(unit): []}  # the unit's own comes first
    for each, leaves in kin:
        by_setting.setdefault(_but_for_seeds(each), []).append(leaves)
    same_start = bool(old.provenance["weights"]) and not what_differs(old, new, {arithmetic(old)})
    for name in sorted(before.keys() | after.keys()):
        if name == "table.on_front" or (others and name.partition(".")[0] in CHOICES):
            continue
        was, now = before.get(name), after.get(name)
        if was is None or now is None or was.shape != now.shape:
            problem = "is missing or has another shape"
        elif object in (was.dtype, now.dtype):
            # On another path, only text that no setting or seed has ever changed must stay.
            fixed = len(kin) >= ENOUGH and all(np.array_equal(leaves.get(name, []), was) for _, leaves in kin)
            wrong = (was != now) & (fixed or not others)
            problem = _first(wrong, "is stored as {!r} but computes to {!r}", was, now)
        elif others:
            groups = [[leaves[name] for leaves in group if name in leaves] for group in by_setting.values()]
            problem = _beyond_spread(name, was, now, groups, same_start)
        elif was.dtype == bool:
            problem = f"differs in {(was != now).sum()} of {was.size} rows" if (was != now).mean() > TOLERANCE else ""
        else:
            problem = _beyond(was, now, PROBE_TOLERANCE if name.startswith("table.probe_") else TOLERANCE)
        if problem:
            yield f"'{name}' {problem}"


def _beyond_spread(
    name: str, was: np.ndarray, now: np.ndarray, groups: list[list[np.ndarray]], same_start: bool
) -> str:
    """`groups` hold this result under each seed: first for the unit's own setting, then for the function's others.

    A unit with the `same_start` was given the very networks and data of its record, and moves less than seeds do.
    """
    if name.startswith("table."):  # any one trial may collapse on another path
        if not (both := np.isfinite(was) & np.isfinite(now)).any():
            return ""
        return _beyond(was[both].mean(keepdims=True), now[both].mean(keepdims=True), LEAST_SPREAD, was[both].std())
    groups = [[_summary(each) for each in group if each.shape == was.shape] for group in groups]
    own, repeated = groups[0], [group for group in groups if len(group) > 1]
    deviation, measured = _deviation(own), sum(map(len, repeated)) >= ENOUGH
    if measured and len(own) < ENOUGH:  # a few seeds may agree by chance
        usual = float(np.median(list(map(_deviation, repeated))))
        most = LEAST_SPREAD * np.fmax(1, np.abs(was)).max(initial=0) / DEVIATIONS if same_start else np.inf
        deviation = max(deviation, min(usual, most))
    return _beyond(_summary(was), _summary(now), TOLERANCE if measured else LEAST_SPREAD, DEVIATIONS * deviation)


def _summary(values: np.ndarray) -> np.ndarray:
    return values.mean(keepdims=True) if values.dtype == bool else values


def _deviation(seeds: list[np.ndarray]) -> float:
    """The largest along a curve, which may jump at any point and not only where one of these seeds did."""
    return float(np.nan_to_num(np.std(seeds, axis=0, ddof=1)).max(initial=0)) if len(seeds) > 1 else 0.0


def _beyond(was: np.ndarray, now: np.ndarray, tolerance: float, spread: float = 0.0) -> str:
    allowed = np.fmax(tolerance * np.fmax(1, np.abs(was)), spread)
    wrong = (np.abs(was - now) > allowed) | (np.isnan(was) != np.isnan(now))
    return _first(wrong, "is stored as {:.4g} but computes to {:.4g} (tolerance {:.2g})", was, now, allowed)


def _first(wrong: np.ndarray, template: str, *values: np.ndarray) -> str:
    return template.format(*(each[wrong][0] for each in values)) if wrong.any() else ""


def _but_for_seeds(unit: Unit) -> str:
    return str([each for each in settings(unit.plain_arguments).items() if "seed" not in each[0]])


def _leaves(result: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Each result as an array: of floats, of a row's booleans, or of objects where it has text."""
    for name, value in decode(result).items():
        if isinstance(value, list) and any(isinstance(item, dict | list | np.ndarray) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif name != "weights" or prefix:  # their hash changes with the last bit
            items = np.atleast_1d(np.array(value, object))
            kind = object if any(isinstance(item, str) for item in items) else float
            yield prefix + name, value if isinstance(value, np.ndarray) else items.astype(kind)
