"""`audit`: how much embeddings reveal of a private attribute, to the strongest of a panel of adversaries."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from privtune.checks import whole
from privtune.errors import InputError
from privtune.leakage import audit_inputs as inputs
from privtune.leakage import panel, planting, splits
from privtune.leakage.audit_inputs import LEAST_ROWS
from privtune.leakage.report import LEAK, Report, Reports
from privtune.leakage.reserves import Ridge, column_trees
from privtune.leakage.risk import class_risk, floor, risk, risk_interval
from privtune.leakage.splits import PARTS

__all__ = ["LEAST_ROWS", "MEMORY", "PARTS", "Report", "Reports", "audit"]

MEMORY = 2**30
PLENTY = 12  # training rows for each value of an embedding
_STEPS = 7  # loading, five adversaries and the self-test


@dataclass(frozen=True)
class _Rows:
    """The rows of one attribute's audit. Those of one of `people` are not independent."""

    x: np.ndarray
    labels: np.ndarray
    names: np.ndarray
    people: np.ndarray
    train: np.ndarray
    choose: np.ndarray
    report: np.ndarray


def audit(
    embeddings: Any,
    private: Any,
    main: Any = None,
    *,
    subjects: Any = None,
    parts: Any = None,
    seed: int = 0,
    memory: int | None = MEMORY,
    thorough: bool = True,
) -> Any:
    """Train adversaries to infer `private` from `embeddings` [rows, d], and return the `Report` of the strongest.

    A dict of labels, or a DataFrame of several columns, gives `Reports`: one for each attribute.
    Rows are split at random to train, choose and report, with all rows of each of `subjects` on one side.
    `parts` fixes the split instead: "train", "choose" or "report" for each row. Rows are sampled if they need
    more than `memory` bytes. Without `thorough`, only the three standing adversaries run, on the rows as they are.
    """
    seed, memory = whole("seed", seed, 0), None if memory is None else whole("memory", memory)
    several = isinstance(private, Mapping) or (isinstance(private, pd.DataFrame) and private.shape[1] > 1)
    attributes = {str(name): each for name, each in private.items()} if several else {_name(private): private}
    if several and not 0 < len(attributes) == len(private.keys()):
        raise InputError("private needs at least one attribute, and a different name for each.")
    titles = {name: f"private labels '{name}'" if name else "private labels" for name in attributes}
    others = {"main labels": main, "subjects": subjects, "parts": parts}
    inputs.check_indexes({"embeddings": embeddings} | {titles[n]: each for n, each in attributes.items()} | others)
    table = inputs.table_of(embeddings)
    count, width = len(table), int(np.prod(table.shape[1:]))
    coded = {name: inputs.private_codes(each, count, titles[name]) for name, each in attributes.items()}
    people = None if subjects is None else inputs.codes(subjects, count, "subjects")[0]
    mains = None if main is None else inputs.codes(main, count, "main labels")[0]
    parts = None if parts is None else splits.checked(parts, count, people)

    reports, brief = Reports(), count * width < 10**7
    with tqdm(total=_STEPS * len(coded), desc="audit", unit="step", disable=brief, leave=False) as bar:
        for name, (labels, names) in coded.items():
            strata = labels if parts is None else labels * len(PARTS) + pd.factorize(parts)[0]
            kept = inputs.sample(strata, width, len(names), memory, seed)
            rows, notes = _prepare(table, kept, labels, names, people, parts, seed, thorough)
            bar.update()
            report = _measure(rows, np.bincount(labels), seed, thorough, bar)
            lowest = None if mains is None else floor(mains[kept], rows.labels, ~rows.report, rows.report)
            reports[name] = replace(report, floor=lowest, notes=notes, private=name or None, main=_name(main) or None)
            del rows
    return reports if several else reports.popitem()[1]


def _name(labels: Any) -> str:
    return labels.name if isinstance(labels, pd.Series) and isinstance(labels.name, str) else ""


def _prepare(
    table: Any,
    kept: np.ndarray,
    labels: np.ndarray,
    names: np.ndarray,
    people: np.ndarray | None,
    parts: np.ndarray | None,
    seed: int,
    thorough: bool,
) -> tuple[_Rows, tuple[str, ...]]:
    """Load and split the `kept` rows, with a note of anything that was done to them."""
    x, labels, notes = inputs.load(table, kept), labels[kept], []
    if len(kept) < len(table):
        notes.append(f"To fit the memory cap, a sample of {len(kept):,} rows was audited, with small classes whole.")
    if people is not None:
        people = pd.factorize(people[kept])[0]
    elif parts is None:
        people = splits.copies(x, labels)
        if repeats := len(x) - people.max() - 1:
            notes.append(
                f"{repeats:,} row(s) repeat another, and were kept with it. If they are different people, name "
                "each as a subject."
            )
    else:
        people = np.arange(len(x))
        if apart := splits.straddling(parts[kept], splits.copies(x, labels)):
            notes.append(f"parts puts {apart:,} repeated rows on different sides, which can pass for a leak.")
    if thorough and (extreme := inputs.pull_in_extremes(x)):
        notes.append(f"{extreme:,} row(s) lay over ten times as far out as the rest, and were pulled in.")
    masks = splits.masks(splits.split(labels, people, seed) if parts is None else parts[kept], labels, names)
    return _Rows(x, labels, names, people, *masks), tuple(notes)


def _measure(rows: _Rows, counts: np.ndarray, seed: int, thorough: bool, bar: tqdm) -> Report:
    guesses, ridge = _guesses(rows, seed, thorough, bar)
    truth, people = rows.labels[rows.report], rows.people[rows.report]
    table, best = _choose(rows, guesses)
    chosen = guesses[best][rows.report]
    classes = pd.DataFrame(
        [
            (name, counts[label], (chosen[truth == label] == label).mean(), *class_risk(chosen, truth, label, people))
            for label, name in enumerate(rows.names)
        ],
        columns=["label", "rows", "recall", "risk", "low", "high"],
    ).sort_values("risk", ascending=False, kind="stable")
    # Every class is one more chance of a false alarm, so all of them share one per cent.
    exposed = [label for label in classes.index if class_risk(chosen, truth, label, people, 0.01 / len(counts))[1] > 0]
    report = Report(
        risk(chosen, truth),
        risk_interval(chosen, truth, people),
        None,
        best,
        table,
        int(counts.sum()),
        classes.reset_index(drop=True),
        tuple(str(rows.names[label]) for label in exposed),
        audited=len(rows.x),
    )
    if report.outcome != LEAK:
        ridge = ridge or Ridge(rows.x, ~rows.report, rows.people)
        smallest = planting.detectable(ridge, rows.labels, rows.people, seed)
        highest = max(risk_interval(each[rows.report], truth, people)[1] for each in guesses.values())
        report = replace(report, detectable=smallest, bound=max(smallest, highest))
    bar.update()
    return report


def _guesses(rows: _Rows, seed: int, thorough: bool, bar: tqdm) -> tuple[dict[str, np.ndarray], Ridge | None]:
    """Each adversary's guess for every row that did not train it."""
    x, labels, guesses = rows.x, rows.labels, {}
    for name, found in panel.in_turn(x[rows.train], labels[rows.train], x[~rows.train], seed):
        guesses[name] = np.zeros_like(labels)
        guesses[name][~rows.train] = found
        bar.update()
    if not thorough:
        bar.update(2)
        return guesses, None
    guesses["column trees"] = column_trees(x[rows.train], labels[rows.train], seed)(x)
    bar.update()
    ridge = Ridge(x, ~rows.report, rows.people)
    guesses["ridge"] = ridge.guesses(labels)
    bar.update()
    return guesses, ridge


def _choose(rows: _Rows, guesses: dict[str, np.ndarray]) -> tuple[pd.DataFrame, str]:
    """The table of the adversaries that compete, and the strongest of them on rows that do not report."""

    def judged(name: str, on: np.ndarray) -> tuple[float, float]:
        """A risk, and half of its interval."""
        low, high = risk_interval(guesses[name][on], rows.labels[on], rows.people[on])
        return risk(guesses[name][on], rows.labels[on]), (high - low) / 2

    # Ridge is cross-validated, so the training rows judge it too.
    choosing = {name: judged(name, ~rows.report if name == "ridge" else rows.choose) for name in guesses}
    if rows.train.sum() >= PLENTY * rows.x.shape[1]:  # a reserve must be clearly ahead of the standing three
        merits = {name: value for name, (value, _) in list(choosing.items())[:3]}
        needed = max(merits.values()) + max(0.01, *(choosing[name][1] for name in merits))
        merits |= {
            name: value for name, (value, _) in choosing.items() if min(value, judged(name, rows.choose)[0]) > needed
        }
    else:  # less a standard error, since one of five is often lucky on so few rows
        merits = {name: value - margin / 2 for name, (value, margin) in choosing.items()}
    table = pd.DataFrame(
        [(name, choosing[name][0], judged(name, rows.report)[0]) for name in merits],
        columns=["adversary", "choosing risk", "risk"],
    )
    return table, max(merits, key=merits.__getitem__)
