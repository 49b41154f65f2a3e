"""Does the audit find what scikit-learn finds, and stay silent where nothing leaks?

    python benchmarks/audit_suite.py [leaks] [real] [alarms] [million] --data DIR --log FILE

Each run is a line of the log, and is not repeated, so the suite can be stopped and resumed.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import privtune as pt
import real_embeddings
from planted_leaks import CASES, Case
from privtune.leakage import splits
from privtune.leakage.risk import risk, risk_interval

NULL_RUNS = 200
Runs = Iterator[tuple[str, int, Callable[[], dict[str, Any]]]]


def audited(case: Case, seed: int) -> dict[str, Any]:
    report = pt.audit(case.x, case.private, subjects=case.subjects, seed=seed)
    found = {"audit": report.risk, "outcome": report.outcome, "bound": report.bound, "adversary": report.adversary}
    return {"size": "{:,} x {:,}".format(*case.x.shape), "bayes": case.bayes} | found


def compared(case: Case, seed: int) -> dict[str, Any]:
    """The rivals learn from the audit's training and choosing rows, and are scored on its reporting rows."""
    labels = pd.factorize(case.private)[0]
    people = splits.copies(case.x, labels) if case.subjects is None else case.subjects
    tested = splits.split(labels, people, seed) == "report"
    x, y, row = case.x[~tested], labels[~tested], audited(case, seed) | {"rival finds": False}
    with warnings.catch_warnings(action="ignore"):  # of convergence, and of defaults that will change
        linear = LogisticRegressionCV(class_weight="balanced", scoring="balanced_accuracy")
        guesses = {"logistic": make_pipeline(StandardScaler(), linear).fit(x, y).predict(case.x[tested])}
    trees = HistGradientBoostingClassifier(early_stopping=True, random_state=seed).fit(x, y)
    guesses["boosted"] = (trees.predict_proba(case.x[tested]) / np.bincount(y)).argmax(axis=1)
    for name, each in guesses.items():
        row[name] = risk(each, labels[tested])
        row["rival finds"] |= risk_interval(each, labels[tested], people[tested])[0] > 0
    return row


def planted(measure: Callable[[Case, int], dict[str, Any]], name: str, leak: bool, seed: int) -> dict[str, Any]:
    return measure(CASES[name](np.random.default_rng([seed, leak, *name.encode()]), leak), seed)


def leaks(options: argparse.Namespace) -> Runs:
    for seed in range(options.seeds):
        for name in CASES:
            yield name, seed, partial(planted, compared, name, True, seed)


def real(options: argparse.Namespace) -> Runs:
    for embed in (real_embeddings.faces, real_embeddings.sentences):
        for name, case in embed(options.data).items():
            for seed in range(options.seeds):
                yield name, seed, partial(compared, case, seed)


def alarms(options: argparse.Namespace) -> Runs:
    for seed, name in zip(range(NULL_RUNS), cycle(CASES)):
        yield name, seed, partial(planted, audited, name, False, seed)


def million(options: argparse.Namespace) -> Runs:
    yield "1,000,000 x 768", 0, partial(mapped, 1_000_000, 768)


def mapped(rows: int, width: int) -> dict[str, Any]:
    """The whole command, imports included, on a .npy file of float32 with a Bayes risk of 0.191."""
    rng = np.random.default_rng(0)
    private = rng.integers(2, size=rows)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "x.npy")).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
            for block in np.array_split(private, 100):
                (rng.standard_normal((len(block), width), "f4") + block[:, None] / width**0.5).astype("<f4").tofile(
                    file
                )
        np.save(labels := Path(folder, "labels.npy"), private)
        words, started = ["audit", path, "--labels", labels, "--private", "labels", "--json"], time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "privtune", *words], stdout=subprocess.PIPE, check=True)
        wall = time.perf_counter() - started
    used, found = resource.getrusage(resource.RUSAGE_CHILDREN), json.loads(done.stdout)
    peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    spent = {"CPU seconds": used.ru_utime + used.ru_stime, "wall seconds": wall, "peak MiB": peak}
    return {"audit": found["risk"], "audited": found["audited"]} | spent


def summary(part: str, runs: pd.DataFrame) -> str:
    if part == "million":
        return runs.to_string(index=False)
    if part == "alarms":
        table = pd.crosstab(runs.name, runs.outcome, margins=True).to_string()
        return f"{table}\nFalse alarms: {(runs.outcome == 'leak').sum()} of {len(runs)}"
    runs = runs.assign(lead=runs.audit - runs[["logistic", "boosted"]].max(axis=1))
    means = dict.fromkeys(runs.columns.intersection(["bayes", "audit", "logistic", "boosted", "lead"]), "mean")
    table = runs.groupby(["name", "size"], sort=False).agg(means | dict.fromkeys(["adversary", "outcome"], ", ".join))
    cleared = (runs.outcome == "none found") & runs["rival finds"] & (runs.get("bayes", 1) > 0.1)
    return (
        f"{table.round(3).to_string()}\nMore than 0.03 behind the better rival: {(runs.lead < -0.03).sum()} of "
        f"{len(runs)} runs; at worst {runs.lead.min():+.3f}. False all-clears: {cleared.sum()}."
    )


def main(words: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (leaks, real, alarms, million)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", help="The folder with adult and fairface, for the real embeddings.")
    parser.add_argument("--log", type=Path, default=Path("results/audit-suite.jsonl"))
    parser.add_argument("--seeds", type=int, default=2, help="The runs of each leak.")
    options = parser.parse_args(words)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"Unknown part '{unknown.pop()}'. Choose from: {', '.join(parts)}.")
    options.log.parent.mkdir(parents=True, exist_ok=True)
    options.log.touch()
    for part in options.parts:
        log = [run for run in map(json.loads, options.log.read_text().splitlines()) if run["part"] == part]
        done = {(run["name"], run["seed"]) for run in log}
        for name, seed, measure in parts[part](options):
            if (name, seed) not in done:
                log.append({"part": part, "name": name, "seed": seed} | measure())
                with options.log.open("a") as file:
                    print(json.dumps(log[-1]), file=file)
        print(f"\n{part}\n{summary(part, pd.DataFrame(log).dropna(axis=1, how='all'))}", flush=True)


if __name__ == "__main__":
    main()
