from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import privtune as pt
from privtune.lab.handles import DataHandle
from privtune.lab.steps.bench import Bench, four_sets
from privtune.lab.steps.searches import choose
from privtune.leakage.recipes import Recipe, random_recipes, table_1
from privtune.leakage.training import Network, Schedule, is_collapsed, train
from privtune.models.heads import HEADS, head
from privtune.models.vgg import vgg16, vgg16_outputs
from test_models import sizes

CPU = torch.device("cpu")
RECIPE = Recipe(30, "cross-entropy", "Adam", 0.01, 1e-5)
SETUP = {"width": 2, "pixels": 32, "hidden": 16, "budgets": [1, 9], "drops": [2], "adversary": 30, "choose": 30}
SMALL = DataHandle("fairface", None, (("train", 150), ("validation", 30)))


def same_weights(first, second):
    return all(map(torch.equal, first.network.state_dict().values(), second.network.state_dict().values()))


@pytest.mark.parametrize("kind", HEADS)
def test_heads_give_logits_and_ignore_labels_when_tested(kind):
    model, x, y = head(kind, 6, 3, hidden=8).eval(), torch.randn(20, 6), torch.randint(3, (20,))
    assert torch.equal(model(x, y), model(x)) and model(x).min() < 0


@pytest.mark.parametrize(("kind", "expected"), [("CosFace", np.cos(1) - 0.35), ("ArcFace", np.cos(1.5))])
def test_margins_touch_only_the_true_class(kind, expected):
    model = head(kind, 2, 2, hidden=0)
    model.directions.data = torch.eye(2)
    logits = model(3 * torch.tensor([[np.cos(1), np.sin(1)]]).float(), torch.tensor([0]))
    assert (logits / 64).tolist()[0] == pytest.approx([expected, np.sin(1)], abs=1e-5)


def test_focal_loss_weights_each_row_by_itself():
    logits, labels = torch.tensor([[0.9, 0.1], [0.2, 0.8]]).log(), torch.tensor([0, 0])
    expected = -(0.1**2 * np.log(0.9) + 0.8**2 * np.log(0.2)) / 2
    assert replace(RECIPE, loss="focal").loss_of(logits, labels).item() == pytest.approx(expected)
    assert RECIPE.loss_of(logits, labels) == functional.cross_entropy(logits, labels)


def test_the_rate_follows_the_authors_schedule():
    factors = [Schedule().factor(epoch) for epoch in (2.4, 30, 40, 70, 100)]
    assert factors == pytest.approx([0.5, 1, 0.1, 0.01, 0.001])


def test_table_1():
    recipes = pd.DataFrame(random_recipes(table_1(), 300, seed=0))
    assert set(recipes.batch_size) == set(range(30, 101, 5)) and set(recipes["head"]) == set(HEADS)
    rates = np.log10(recipes.learning_rate).groupby(recipes.optimizer).agg(["min", "max"]).round()
    assert rates.to_numpy().tolist() == [[-5, -1], [-4, 0]]
    assert {(r.head, r.weight_decay) for r in random_recipes(table_1(four=True), 9, seed=0)} == {("Linear", 1e-3)}


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
def test_a_promotion_resumes_exactly_or_retrains(tmp_path, monkeypatch, optimizer):
    recipe, steps = replace(RECIPE, optimizer=optimizer), []
    unbroken = Bench(SMALL, SETUP, "gender", 0, tmp_path / "other", CPU).trained(recipe, 3)
    factor = Schedule.factor
    monkeypatch.setattr(Schedule, "factor", lambda *arguments: steps.append(1) or factor(*arguments))

    def steps_to(epochs):
        steps.clear()
        trained = Bench(SMALL, SETUP, "gender", 0, tmp_path / "work", CPU).trained(recipe, epochs)
        assert same_weights(trained, unbroken) == (epochs == 3)
        return len(steps)

    assert [steps_to(1), steps_to(3), steps_to(3)] == [3, 6, 0]  # the last as another search would ask for it
    for path in (tmp_path / "work").rglob("*.safetensors"):
        path.write_bytes(b"cut")
    assert steps_to(3) == 9


def test_divergence_and_collapse_are_told_apart_from_learning(tmp_path):
    with pytest.raises(pt.TrialFailed, match="diverged"):
        Bench(SMALL, SETUP, "gender", 0, tmp_path, CPU).trained(replace(RECIPE, optimizer="SGD", learning_rate=1e30), 2)
    labels = np.arange(1000) % 2
    assert is_collapsed(0 * labels, labels) and is_collapsed(np.arange(1000) // 500, labels)
    assert not is_collapsed(np.where(np.arange(1000) < 200, labels, 0), labels)


def test_the_adversaries_find_the_planted_leak_and_not_an_absent_one(tmp_path):
    data = DataHandle("fairface", None, (("train", 1300), ("validation", 300)))
    bench = Bench(data, SETUP | {"width": 4, "adversary": 400, "choose": 300}, "gender", 0, tmp_path, CPU)
    trained, effort = bench.trained(RECIPE, 2), {"trials": 6, "budgets": [4, 12]}
    assert trained.utility("report")["error"] < 0.1 and trained.probe_risks()["probe_race"] > 0.1
    strongest = trained.best_adversary("race", effort)
    trained._embeddings = {rows: torch.randn(len(faces.images), 32) for rows, faces in bench.sets.items()}
    assert abs(trained.risk("race", strongest, effort, "report")) < 0.07
    for rows, noise in trained._embeddings.items():
        noise[:, :7] += 5 * functional.one_hot(torch.tensor(trained.labels(rows, "race")))
    assert trained.risk("race", RECIPE, effort, "report") > 0.6


def test_the_four_sets_share_no_image():
    data = DataHandle("fairface", None, (("train", 40), ("validation", 10)))
    training_images, validation = data.load()["train"].x, data.load()["validation"].x
    training_images[[1, 25, 39]] = validation[4] = training_images[0]
    sets = four_sets(data, 10, 10, CPU)
    assert [len(faces.images) for faces in sets.values()] == [19, 9, 9, 9]
    assert len(torch.cat([faces.images for faces in sets.values()]).unique(dim=0)) == 46
    assert sets["choose"].labels["race"].tolist() == data.load()["train"].attributes["race"][30:39].tolist()


def test_the_rule_that_picks_a_model():
    trials = pd.DataFrame([replace(RECIPE, batch_size=number) for number in range(4)]).assign(
        error=[0.2, 0.24, 0.3, 0.21],
        risk=[0.1, 0.06, 0.01, 0.0],
        on_front=[True, True, True, False],
        private="race",
    )
    assert choose(trials, 0.05)["batch_size"] == 1
    with pytest.raises(pt.SearchFailed, match="full budget"):
        choose(trials.assign(on_front=False), 0.05)


def test_the_paper_profiles_network_takes_a_step():
    size = sizes("08", "paper")
    width, pixels, hidden = (size["setup"][name] for name in ("width", "pixels", "hidden"))
    assert (size["trials"], size["setup"]["budgets"], vgg16_outputs(width, pixels)) == (80, (5, 120), 4608)
    network = Network(vgg16(width), head("Linear", 4608, 7, hidden), pixels)
    images, before = (
        torch.randint(256, (2, 3, *[size["faces"]["size"]] * 2), dtype=torch.uint8),
        network.body[1].weight.clone(),
    )
    train(
        network, images, torch.tensor([0, 6]), replace(RECIPE, optimizer="SGD"), epochs=1, schedule=Schedule(), seed=0
    )
    assert network.embed(images).shape == (2, 4608) and not torch.equal(network.body[1].weight, before)
