"""The audit, where the truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import privtune as pt
from privtune.leakage import panel
from privtune.leakage.risk import risk, risk_interval

ROWS = 4000


def shifted(distance=2.0, share=0.5, rows=ROWS, seed=0):
    """Two unit Gaussians `distance` apart, whose Bayes risk is Phi(distance / 2) - 1/2 whatever their shares."""
    rng = np.random.default_rng(seed)
    labels, x = (rng.random(rows) < share).astype(int), rng.normal(size=(rows, 12))
    x[:, 0] += distance * labels
    return x, labels


def xor():
    x, _ = shifted(0)
    return x, (x[:, 0] * x[:, 1] > 0).astype(int)


@pytest.mark.parametrize(("distance", "share"), [(0.7, 0.5), (2, 0.5), (2, 0.08)])
def test_gaussians_give_their_bayes_risk(distance, share):
    report = pt.audit(*shifted(distance, share))
    low, high = report.interval
    assert low - 0.01 < stats.norm.cdf(distance / 2) - 0.5 < high + 0.01
    assert report.rows == ROWS and report.floor is None and high - low < 0.1


def test_a_leak_that_is_only_non_linear():
    risks = pt.audit(*xor()).adversaries.set_index("adversary").risk
    assert abs(risks["probe"]) < 0.06 and risks["MLP"] > 0.4 and risks["trees"] > 0.3


def test_no_leak_under_imbalance():
    report = pt.audit(*shifted(0, 0.05, rows=8000))
    assert report.interval[0] - 0.01 < 0 < report.interval[1] + 0.01


@pytest.mark.parametrize("leak", [shifted, xor])
def test_rescaling_rotating_and_burying_change_nothing_for_the_standing_panel(leak):
    (x, labels), rng = leak(), np.random.default_rng(1)
    buried = np.hstack([x, 1000 * rng.normal(size=(ROWS, 12))]) @ stats.ortho_group.rvs(24, random_state=0)
    expected = pt.audit(x, labels, thorough=False).risk
    for disguised in (1e-6 * x * 10 ** rng.uniform(-3, 3, 12) + 1e-3, buried.astype(np.float32)):
        assert pt.audit(disguised, labels, thorough=False).risk == pytest.approx(expected, abs=0.035)


def test_constant_repeated_and_very_many_columns():
    x, labels = shifted(6, rows=120)
    assert pt.audit(np.hstack([np.tile(x, 20), np.full((120, 3), 0.1)]), labels).risk > 0.4
    assert pt.audit(np.ones((120, 2)), labels).risk == 0


def test_the_floor_is_the_risk_of_the_main_label():
    x, labels = shifted(0)
    main = np.where(np.random.default_rng(1).random(ROWS) < 0.8, labels, 1 - labels)
    assert pt.audit(x, labels, main=main).floor == pytest.approx(0.3, abs=0.035)


def test_one_persons_rows_stay_together():
    x, labels = shifted(0, rows=100)
    people = np.repeat(np.arange(100), 10)
    x = x[people] + np.random.default_rng(1).normal(0, 0.01, (1000, 12))
    together = pt.audit(x, labels[people], subjects=people)
    assert pt.audit(x, labels[people]).risk > 0.4 > 0.25 > together.risk
    assert together.interval[1] - together.interval[0] > 0.2  # 30 people, not 300 rows


def test_the_reporting_rows_neither_train_nor_choose():
    x, labels = shifted(6, rows=600)
    parts = np.array(["train", "choose", "report"] * 200)
    report = pt.audit(x, np.where(parts == "report", 1 - labels, labels), parts=parts)
    assert report.adversaries["choosing risk"].max() > 0.45 and report.risk < -0.45


def test_labels_of_any_type_and_the_seed():
    x, labels = shifted(rows=200)
    x = x.astype(np.float32)
    first = pt.audit(x, labels, seed=1)
    again = pt.audit(torch.tensor(x, requires_grad=True), pd.Series(labels).map({0: "no", 1: "yes"}), seed=1)
    assert again.adversaries.equals(first.adversaries)
    assert not pt.audit(x, labels, seed=2).adversaries.equals(first.adversaries)


def test_the_interval_covers():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 100, 500])
    guesses = [np.where(rng.random(630) < 0.7, labels, (labels + 1) % 3) for _ in range(400)]
    assert (
        0.92 < np.mean([low < 0.7 - 1 / 3 < high for low, high in (risk_interval(g, labels) for g in guesses)]) < 0.98
    )
    assert risk(np.full(630, 2), labels) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"private": [0, 1] * 10}, "40 embeddings"),
        ({"private": ["a"] * 40}, "at least two classes"),
        ({"private": ["a"] * 37 + ["b"] * 3}, "'b' has 3 row"),
        ({"private": ["a", "b"] * 19 + ["a", None]}, "missing value in row 39"),
        ({"embeddings": [[np.nan]] * 40}, "NaN or infinity"),
        ({"embeddings": [["a"]] * 40}, "must be numbers"),
        ({"subjects": [0, 1] * 20}, "Add rows or subjects"),
        ({"parts": ["test"] * 40}, "'train', 'choose' or 'report'"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(pt.InputError, match=message):
        pt.audit(**{"embeddings": np.eye(40), "private": [0, 1] * 20} | change)


def test_the_probe_never_guesses_a_class_that_it_has_not_seen():
    labels = np.repeat([0, 2], 50)
    z = np.random.default_rng(0).normal(size=(100, 3)) + 4 * labels[:, None]
    assert np.array_equal(panel.probe(z, labels)(z), labels)
