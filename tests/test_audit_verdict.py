"""The audit clears only what it could have caught, and raises no false alarm."""

import re
import tracemalloc
from importlib import import_module

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

import privtune as pt
from conftest import ROOT
from privtune.leakage import panel
from privtune.leakage.audit_inputs import MIB
from privtune.leakage.reserves import Ridge
from privtune.leakage.risk import risk_interval
from test_audit import shifted


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    """The MLP is most of an audit's time, and has its own tests."""
    monkeypatch.setattr(panel, "perceptron", lambda z, labels, seed: panel.probe(z, labels))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("planted_leaks")


@pytest.mark.parametrize(("rows", "width"), [(400, 150), (400, 420)])
def test_a_quiet_leak_in_a_wide_embedding(planted, rng, rows, width):
    case = planted.quiet(rng, True, rows, width, 12)
    report = pt.audit(case.x, case.private)
    assert report.adversary == "ridge" and report.risk > 0.35
    plain = pt.audit(case.x, case.private, thorough=False)
    assert list(plain.adversaries.adversary) == ["probe", "MLP", "trees"] and plain.outcome != "none found"


def test_a_leak_in_one_column_calls_a_reserve_though_rows_are_plenty(planted, rng):
    case = planted.CASES["sparse spread"](rng, True)
    report = pt.audit(case.x, case.private)
    assert report.adversary == "column trees" and report.risk == pytest.approx(case.bayes, abs=0.05)


def test_plenty_of_rows_give_the_standing_panels_numbers():
    x, labels = shifted(1, rows=1000)
    assert pt.audit(x, labels).adversaries.equals(pt.audit(x, labels, thorough=False).adversaries)


def test_our_binning_grows_the_same_trees():
    x, labels = shifted(1, 0.2, rows=900)
    x = x[:, :1]
    theirs = HistGradientBoostingClassifier(max_iter=60, max_leaf_nodes=8, l2_regularization=1, class_weight="balanced")
    agree = theirs.fit(x[:600], labels[:600]).predict(x) == panel.boosted(x[:600], labels[:600], 8, 0)(x)
    assert agree.mean() > 0.95  # all of them under scikit-learn 1.9; earlier ones ignore the weights in binning


def test_ridge_reads_no_reporting_label():
    (x, labels), known = shifted(1, rows=200), np.arange(200) < 140
    ridge = Ridge(x, known, np.arange(200))
    assert np.array_equal(ridge.guesses(labels), ridge.guesses(np.where(known, labels, 1 - labels)))


def test_the_three_outcomes_read_differently():
    leak, clear, few = (pt.audit(*shifted(distance, rows=rows)) for distance, rows in [(3, 99), (0, 3000), (0, 99)])
    assert [each.outcome for each in (leak, clear, few)] == ["leak", "none found", "too few rows"]
    assert [each.verdict.startswith("No leak") for each in (leak, clear, few)] == [False, True, False]
    assert leak.bound is None and 0.03 < clear.detectable <= clear.bound <= 0.1 < 0.2 < few.bound
    assert "No leak" not in few.plot().get_title()
    plt.close()


def test_the_self_test_knows_that_width_hides_a_leak(rng):
    labels = np.arange(1200) % 2
    narrow, wide = (pt.audit(rng.normal(size=(1200, width)), labels) for width in (2, 300))
    assert wide.detectable > narrow.detectable + 0.03 and wide.outcome == "too few rows"


def test_copies_of_a_row_are_no_leak_but_a_coarse_code_is(rng):
    x, labels = rng.normal(size=(150, 60)), rng.integers(2, size=150)
    copied = np.tile(x, (4, 1)), np.tile(labels, 4)
    report = pt.audit(*copied)
    assert report.outcome == "too few rows" and report.notes[0].startswith("450 row(s) repeat")
    assert pt.audit(*copied, subjects=np.arange(600)).outcome == "leak"
    assert "can pass for a leak" in pt.audit(*copied, parts=rng.choice(["train", "choose", "report"], 600)).notes[0]
    assert pt.audit(labels[:, None], labels).risk == 0.5
    code = rng.integers(40, size=1200)
    assert pt.audit(x[code], labels[code] ^ (rng.random(1200) < 0.1)).risk > 0.3


@pytest.mark.parametrize(("people", "each"), [(2, 30), (3, 30), (8, 30), (3, 1)])
def test_the_interval_covers_with_few_subjects(rng, people, each):
    who = np.repeat(np.arange(2 * people), each)
    draws = [rng.random(len(who)) < rng.beta(0.1, 0.1, 2 * people)[who] for _ in range(300)]
    intervals = [risk_interval(guesses.astype(int), who % 2, who) for guesses in draws]
    assert np.mean([low <= 0 <= high for low, high in intervals]) > 0.93


def test_extreme_rows_do_not_blind_it(rng):
    x, labels = shifted(3, rows=1000)
    x[::25] = 1e9 * rng.normal(size=(40, 12))
    report = pt.audit(x, labels)
    assert report.adversaries.risk[0] > 0.35 and report.notes[0].startswith("40 row(s) lay")


@pytest.mark.parametrize("argument", ["private", "main", "subjects"])
def test_indexes_that_disagree_are_refused(argument):
    frame, labels = pd.DataFrame(np.eye(40)), pd.Series([0, 1] * 20)
    with pytest.raises(pt.InputError, match="different pandas indexes"):
        pt.audit(frame, **{"private": labels, argument: labels[::-1]})


def test_several_attributes_and_an_exposed_minority(planted, rng):
    case = planted.minority(rng, True)
    reports = pt.audit(case.x, pd.DataFrame({"origin": case.private, "coin": rng.integers(2, size=2000)}))
    assert reports.table.outcome.tolist() == ["leak", "none found"]
    origin = reports["origin"]
    assert origin.exposed[0] == "4" and origin.classes.risk[0] > 0.6 > 0.25 > origin.risk
    assert origin.classes.risk.mean() == pytest.approx(origin.risk)
    names = [tick.get_text() for tick in reports.plot().get_yticklabels()]
    assert names[:2] == ["origin: leak", "4"] and names[-1] == "coin: none found"
    plt.close()


def test_the_memory_cap_samples_a_mapped_file_and_keeps_a_small_class(rng, tmp_path):
    labels = np.arange(60_000) % 300 == 0
    np.save(tmp_path / "x.npy", rng.standard_normal((60_000, 100), np.float32) + labels[:, None])
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    with pytest.raises(pt.InputError, match=r"at least \d+ MiB, and the memory cap is 1 MiB"):
        pt.audit(x, labels, memory=MIB)
    pt.audit(x[:3000, :2], labels[:3000])  # so that no import is counted
    tracemalloc.start()
    report = pt.audit(x, labels, memory=64 * MIB)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * MIB  # of the cap, 48 are for what this cannot trace
    assert report.risk > 0.48 and report.rows == 60_000 > 5000 > report.audited and "sample" in report.notes[0]


def test_the_benchmark_compares_like_with_like(planted, rng):
    suite = import_module("audit_suite")
    run = suite.compared(planted.shifted(rng, True, rows=300, width=2, distance=9), 0)
    assert run["audit"] == run["logistic"] == 0.5 and run["rival finds"]
    missed = pd.DataFrame([run | {"name": "plain", "audit": 0.0, "outcome": "none found"}])
    assert "1 of 1 runs; at worst -0.500. False all-clears: 1." in suite.summary("leaks", missed)


def test_the_manuals_example_runs():
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/audit.md").read_text(), re.DOTALL)[1], names := {})
    assert names["reports"].table.outcome.tolist() == ["leak", "too few rows"]
    plt.close()
