import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import privtune as pt


def identity(classes):
    """Key parameters of a model whose outputs are its inputs."""
    layer = nn.Linear(classes, classes, bias=False)
    nn.init.eye_(layer.weight)
    return pt.KeyParameters(layer)


def score(x, y, **options):
    keys = identity(torch.tensor(np.array(x)).shape[1])
    return pt.DataHolder(keys, x, y, **{"digits": None} | options)(keys.vector()[None])[0].tolist()


LOGITS = [[3.0, 2, 1], [3, 2, 1], [3, 2, 1], [1, 2, 3]]


@pytest.mark.parametrize(("metric", "expected"), [("accuracy", 0.5), ("top2", 0.75), ("top-2", 0.75), ("top3", 1)])
def test_accuracy_and_top_k(metric, expected):
    assert score(LOGITS, [0, 1, 2, 2], metric=metric) == expected


@pytest.mark.parametrize("labels", [[1, 0, 0, 0], [True, False, False, False], [[1.0], [0.0], [0.0], [0.0]]])
def test_one_logit_is_a_binary_classifier(labels):
    assert score([[1.0], [-1], [2], [-3]], labels) == 0.75


def test_demographic_parity_is_minus_the_widest_gap():
    x = [[1.0], [1], [1], [-1], [1], [-1], [-1], [-1], [1], [-1]]
    both = score(x, [1] * 10, metric=["accuracy", "demographic_parity"], groups=[7] * 4 + [2] * 4 + [5] * 2)
    assert both == [0.5, -0.5]


@pytest.mark.parametrize(
    ("value", "digits", "expected"),
    [(0.84249, 3, 0.842), (0.004567, 2, 0.0046), (-1234.5, 2, -1200), (0.0, 3, 0)],
)
def test_scores_are_rounded_to_significant_figures(value, digits, expected):
    assert score(LOGITS, [0] * 4, metric=lambda outputs, labels: value, digits=digits) == expected


def test_arrays_frames_and_datasets_score_like_tensors():
    x, y, keys = torch.randn(30, 3), torch.randint(3, (30,)), identity(3)
    candidates = pt.PPS(keys, sigma=1.0).ask()
    expected = pt.DataHolder(keys, x, y)(candidates)
    assert len(expected.unique()) > 1
    for given_as in [
        (x.double().numpy(), y.numpy()),
        (pd.DataFrame(x), pd.Series(y)),
        (TensorDataset(x, y),),
    ]:
        assert torch.equal(pt.DataHolder(keys, *given_as)(candidates), expected)


@given(budget=st.integers(0, 30), calls=st.lists(st.integers(1, 12), max_size=8))
def test_a_call_past_the_budget_computes_and_costs_nothing(budget, calls):
    keys, seen = identity(3), []
    holder = pt.DataHolder(keys, LOGITS, [0] * 4, metric=lambda *_: seen.append(1) or 1.0, budget=budget)
    spent = 0
    for count in calls:
        if spent + count <= budget:
            spent += len(holder(keys.vector().repeat(count, 1)))
        else:
            with pytest.raises(pt.BudgetExhausted):
                holder(keys.vector().repeat(count, 1))
        assert holder.spent == len(seen) == spent


def test_the_model_runs_in_eval_mode():
    keys = pt.KeyParameters(nn.Sequential(nn.Dropout(0.9), identity(3).model).train())
    assert pt.DataHolder(keys, LOGITS, [0, 0, 0, 2])(keys.vector().repeat(20, 1)).eq(1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [0, 1]}, "4 rows of inputs but 2 labels"),
        ({"y": None}, "Labels are missing"),
        ({"y": list("abba")}, "name 2 classes"),
        ({"y": [0, 1, 2, 3]}, "Number them from 0"),
        ({"y": [0, -1, 1, 1]}, "one class index"),
        ({"y": [0, 0.5, 1, 1]}, "one class index"),
        ({"x": [[float("nan"), 0, 0]] * 4}, "outputs hold NaN"),
        ({"metric": "acuracy"}, "Unknown metric"),
        ({"metric": "top5"}, "Lower k"),
        ({"metric": "demographic_parity"}, "needs groups="),
        ({"metric": "demographic_parity", "groups": [0, 1]}, "2 group values"),
        ({"metric": lambda outputs, labels: float("nan")}, "NaN or infinite score"),
        ({"metric": lambda outputs, labels: outputs}, "one number"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "gpu"}, "Unknown device"),
        ({"digits": 0}, "digits must be"),
        ({"budget": 2.5}, "budget must be"),
        ({"batch_stats": 2}, "no batch-normalisation layer"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(pt.InputError, match=message):
        score(**{"x": LOGITS, "y": [0] * 4} | options)


@pytest.mark.parametrize("candidates", [torch.zeros(9), torch.zeros(2, 8), torch.full((2, 9), float("nan"))])
def test_bad_candidates_cost_nothing(candidates):
    holder = pt.DataHolder(identity(3), LOGITS, [0] * 4, budget=5)
    with pytest.raises(pt.InputError, match=r"[Cc]andidate"):
        holder(candidates)
    assert holder.spent == 0


def test_rows_kept_aside_reach_no_score():
    seen, keys = [], identity(1)
    holder = pt.DataHolder(
        keys, torch.ones(50, 1), torch.arange(50), metric=lambda _, y: seen.append(y) or 0, aside=0.2
    )
    holder(keys.vector()[None])
    assert holder.verdict(keys.vector()).rows == 10 and (holder.rows, holder.spent) == (40, 1)
    assert sorted(torch.cat(seen[:2]).tolist()) == list(range(50))


@pytest.mark.parametrize("metric", ["accuracy", "roc_auc"])
def test_the_verdict_deploys_a_real_gain_and_nothing_else(metric):
    layer, x = nn.Linear(2, 1, bias=False), torch.randn(1000, 2)
    nn.init.ones_(layer.weight)
    holder = pt.DataHolder(pt.KeyParameters(layer), x, x[:, 0] > 0, metric=metric, aside=0.3)
    better, same, worse = (holder.verdict(theta) for theta in ([1.0, 0], [1.0, -1], [0.0, 1]))
    assert (better.deploy, same.deploy, worse.deploy) == (True, False, False) and worse.interval[1] < 0
    assert better.after == 1 and better.interval[0] < 1 - better.before < better.interval[1]


def test_a_verdict_needs_rows_aside_and_under_epsilon_a_promise():
    keys, x, y = identity(3), torch.randn(50, 3), torch.randint(3, (50,))
    with pytest.raises(pt.InputError, match="aside="):
        pt.DataHolder(keys, x, y).verdict(keys.vector())
    with pytest.raises(pt.InputError, match="10 rows or more"):
        pt.DataHolder(keys, x, y, aside=0.1)
    private = pt.DataHolder(keys, x, y, aside=0.5, budget=2, epsilon=1, metric=lambda out, _: out[:, 0], bounds=(0, 1))
    with pytest.raises(pt.InputError, match="epsilon does not cover"):
        private.verdict(keys.vector())
    assert private.verdict(keys.vector(), secret=True).interval == (0, 0)
