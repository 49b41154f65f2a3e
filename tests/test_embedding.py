"""One call from features to an embedding that leaks little."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import privtune as pt
from privtune.leakage import embedding, splits
from privtune.models import seeded


def people(rows, seed=0):
    """Features of awkward scales, with a constant one. One holds the job, and another the town."""
    rng = np.random.default_rng(seed)
    job, town = rng.integers(2, size=(2, rows))
    x = rng.normal(size=(rows, 8))
    x[:, 0] += 4 * job
    x[:, 1] += 4 * town
    x = x * [1e-4, 1e3, 1, 1, 1, 1, 1, 0] + 5
    return x, pd.Series(np.array(["nurse", "baker"])[job], name="job"), pd.Series(town, name="town")


@pytest.fixture(scope="module")
def learnt():
    return pt.learn_embedding(*people(3000), width=16)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(embedding, "DECAYS", (1e-4, 1e-1))
    monkeypatch.setattr(embedding, "NOISES", (0.0,))


def test_the_leak_goes_and_the_task_stays_on_new_rows(learnt):
    x, job, town = people(3000, seed=1)
    assert learnt.plain_report.risk > 0.3
    assert learnt.report.outcome != "leak"
    assert pt.audit(learnt.model.embed(x), town, thorough=False).risk < 0.06
    assert learnt.classes == ["baker", "nurse"]
    answers = np.array(learnt.classes)[learnt.model(torch.tensor(x)).argmax(dim=1)]
    assert (answers == job).mean() == pytest.approx(learnt.accuracy, abs=0.03)
    assert learnt.accuracy > 0.95
    assert "'town'" in str(learnt)


def test_a_state_dict_keeps_all_of_it(learnt):
    x = torch.tensor(people(50)[0])
    loaded = pt.load_embedding(safetensors.torch.load(safetensors.torch.save(learnt.model.state_dict())))
    with seeded(0):
        expected = learnt.model.embed(x), learnt.model(x)
    with seeded(0):
        torch.testing.assert_close((loaded.embed(x), loaded(x)), expected, rtol=0, atol=0)
    assert not torch.equal(loaded.embed(x), loaded.embed(x))


def test_a_state_without_its_noise_or_from_the_future_is_refused(learnt):
    state = learnt.model.state_dict()
    with pytest.raises(pt.InputError, match=r"body\.noise"):
        pt.load_embedding({name: value for name, value in state.items() if name != "body.noise"})
    with pytest.raises(pt.InputError, match="Upgrade"):
        pt.load_embedding(state | {"body.format": torch.tensor(2)})


def test_the_reporting_rows_choose_nothing(brief):
    x, job, town = people(600)
    parts = np.resize(["network", "network", "train", "choose", "report"], 600)
    spoilt = np.where(parts[:, None] == "report", x[::-1], x)
    first, second = (pt.learn_embedding(each, job, town, parts=parts, width=4, steps=60) for each in (x, spoilt))
    pd.testing.assert_frame_equal(first.trials, second.trials)
    assert first.accuracy > 0.9 > 0.7 > second.accuracy


def test_a_leak_that_the_task_needs_is_reported(brief):
    x, job, _ = people(600)
    with torch.inference_mode():  # where features are often computed
        found = pt.learn_embedding(torch.tensor(x), job, job, width=4, steps=60, within=np.float32(0.01))
    assert found.report.outcome == "leak"
    assert found.report.floor == 0.5


def test_the_choice_is_the_least_risk_near_the_best_usable_accuracy():
    trials = pd.DataFrame({"accuracy": [0.9, 0.89, 0.85, 0.95], "risk": [0.3, 0.1, 0.0, np.nan]})
    assert [embedding._choose(trials, within) for within in (0, 0.02, 0.1)] == [0, 1, 2]


def test_subjects_stay_on_one_side():
    subjects = np.arange(800) // 4
    parts = splits.split_with_network(subjects % 2, subjects, seed=0)
    assert not splits.straddling(parts, subjects)
    assert pd.Series(parts).value_counts().to_dict() == {"network": 400, "train": 200, "report": 120, "choose": 80}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"within": 2}, "share of the rows"),
        ({"main": np.zeros(600)}, "fewer than two main classes"),
        ({"main": np.zeros(599)}, "Give one a row"),
        ({"parts": ["test"] * 600}, "'network', 'train', 'choose' or 'report'"),
        ({"subjects": np.zeros(600)}, "Add rows or subjects"),
        ({"features": np.full((600, 3), np.nan)}, "NaN"),
        ({"features": np.ones((600, 3))}, "No network learnt"),
    ],
)
def test_bad_input_is_explained(change, message, brief):
    given = dict(zip(("features", "main", "private"), people(600), strict=True))
    with pytest.raises(pt.PrivtuneError, match=message):
        pt.learn_embedding(**given | change, steps=60)
