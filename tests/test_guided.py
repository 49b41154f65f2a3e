import re
from pathlib import Path

import numpy as np
import pytest
import torch
from cmaes import SepCMA
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import privtune as pt
from conftest import DEVICES, ROOT
from privtune.lab.handles import DataHandle, Weights
from privtune.lab.steps import cifar, guided
from privtune.models import seeded

DIRECTIONS = torch.tensor([[1.0, 1, 1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1, 0], [0, 0, 0, 0, 0, 0, 0, 0, 3]])
SEARCHES = pytest.mark.parametrize("kind", ["GuidedSearch", "CMAES"])


def problem(budget=None, **options):
    """A linear classifier that starts at chance. Of DIRECTIONS, only the first helps."""
    layer = nn.Linear(8, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[0.2, -0.2] * 4]), torch.zeros(1)
    keys, x = pt.KeyParameters(layer), torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    return keys, pt.DataHolder(keys, x, x[:, :4].sum(dim=1) > 0, budget=budget, **options)


def build(kind, keys, **options):
    return pt.GuidedSearch(keys, DIRECTIONS, **options) if kind == "GuidedSearch" else pt.CMAES(keys, **options)


def test_the_mix_starts_even_and_takes_a_pps_step():
    keys, _ = problem()
    search = pt.GuidedSearch(keys, DIRECTIONS, sigma=0.5, step=0.2, batch_size=4)
    torch.testing.assert_close(search.theta, keys.vector() + DIRECTIONS.mean(dim=0))
    moves = search.ask() - search.theta
    delta = moves @ DIRECTIONS.pinverse() / 0.5
    torch.testing.assert_close(0.5 * delta @ DIRECTIONS, moves)  # nothing lies outside the directions' span
    torch.testing.assert_close(delta, -delta.flip(0))
    search.tell([0.9, 0.7, 0.9, 0.7])
    torch.testing.assert_close(search.mix, 1 / 3 + 0.2 * (delta[0] - delta[1] + delta[2] - delta[3]) / 4)
    torch.testing.assert_close(search.theta, keys.vector() + search.mix @ DIRECTIONS)


def test_queries_find_the_direction_that_helps():
    keys, holder = problem(100)
    search = pt.GuidedSearch(keys, DIRECTIONS, step=0.1)
    run = pt.tune(search, holder, checkpoints=[0])
    before, after = problem()[1](torch.stack([run.snapshots[0], run.theta]))
    assert before < 0.75 and after > 0.85
    assert search.mix[0] > 3 * search.mix[1:].abs().max()


@given(budget=st.integers(2, 45))
def test_a_short_last_batch_uses_the_budget(budget):
    keys, holder = problem(budget)
    pt.tune(pt.GuidedSearch(keys, DIRECTIONS), holder)
    assert holder.spent == budget - budget % 2


def test_cma_es_is_the_package_maximising():
    keys, holder = problem(600)
    search, theirs = pt.CMAES(keys, sigma=0.2), SepCMA(keys.vector().double().numpy(), 0.2, population_size=10)
    candidates = search.ask()
    scores = search.tell(holder(candidates))
    theirs.tell(list(zip(candidates.double().numpy(), -scores.numpy(), strict=True)))
    np.testing.assert_allclose(search.theta, theirs.mean, atol=1e-6)
    assert problem()[1](pt.tune(search, holder).theta[None]) > 0.95


@SEARCHES
def test_flat_scores_take_no_step(kind):
    search = build(kind, problem()[0])
    start, first = search.theta, search.ask()
    search.tell([0.847] * len(first))
    assert torch.equal(search.theta, start) and not torch.equal(search.ask(), first)


@SEARCHES
def test_weights_combine_the_metrics(kind):
    keys, scores = problem()[0], torch.rand(10, 2, dtype=torch.float64)
    weighted, plain = build(kind, keys, weights=(1, -3)), build(kind, keys)
    weighted.ask(), plain.ask()
    weighted.tell(scores), plain.tell(scores[:, 0] - 3 * scores[:, 1])
    torch.testing.assert_close(weighted.theta, plain.theta)


@SEARCHES
def test_a_search_depends_on_its_own_seed_alone(kind):
    def result(seed, global_seed):
        keys, holder = problem(30)
        torch.manual_seed(global_seed)
        return pt.tune(build(kind, keys, seed=seed), holder).theta

    assert torch.equal(result(1, 1), result(1, 2))
    assert not torch.equal(result(1, 1), result(2, 1))


@SEARCHES
def test_a_saved_search_goes_on_as_an_unbroken_one(kind, tmp_path):
    keys, holder = problem()
    unbroken = build(kind, keys, sigma=0.2, seed=3)
    resumed = pt.GuidedSearch(keys, torch.ones(1, 9)) if kind == "GuidedSearch" else pt.CMAES(keys)
    pt.tune(unbroken, holder, queries=30)
    waiting = unbroken.ask()
    unbroken.save(tmp_path / "state.safetensors")
    resumed.load(tmp_path / "state.safetensors")
    assert torch.equal(resumed.ask(), waiting)
    assert torch.equal(*(pt.tune(search, holder, queries=60).theta for search in (unbroken, resumed)))


@SEARCHES
def test_states_of_format_1_still_open(kind):
    keys, holder = problem()
    fresh, stored = build(kind, keys, seed=3), build(kind, keys)
    pt.tune(fresh, holder, queries=30)
    stored.load(Path(__file__).parent / "formats" / f"{kind}-1.safetensors")
    torch.testing.assert_close(*(pt.tune(search, holder, queries=20).theta for search in (fresh, stored)))


def sign_problem(device="cpu"):
    """A classifier of the first input's sign, with public data that it gets right."""
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[4.0, 0.0]]), torch.zeros(1)
    x = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    return pt.KeyParameters(layer.to(device)), x, x[:, 0] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_directions_undo_their_shifts_and_queries_pick_among_them(device):
    keys, x, y = sign_problem(device)
    shifts = [lambda x: x + 1, lambda x: x - 1]
    directions = pt.learn_directions(keys, x[:500], y[:500], shifts=shifts, epochs=10, rate=0.2)
    assert directions[0, -1] < -2 and directions[1, -1] > 2  # the biases
    holder = pt.DataHolder(keys, x[500:] + 0.7, y[500:])
    run = pt.tune(pt.GuidedSearch(keys, directions, step=0.1), holder, queries=100, checkpoints=[0])
    before, after = holder(torch.stack([run.snapshots[0], run.theta]))
    assert before < 0.8 and after > 0.93


def test_learning_is_seeded_reads_datasets_and_changes_nothing():
    keys, x, y = sign_problem()
    start, public, shifts = keys.vector(), x.clone(), [lambda x: x.add_(torch.randn_like(x))]
    first = pt.learn_directions(keys, x, y, shifts=shifts)
    assert torch.equal(first, pt.learn_directions(keys, TensorDataset(x, y), shifts=shifts))
    assert not torch.equal(first, pt.learn_directions(keys, x, y, shifts=shifts, seed=1))
    assert torch.equal(keys.vector(), start) and torch.equal(x, public)


def test_with_batch_stats_a_direction_ignores_what_the_statistics_undo():
    with seeded(0):
        keys = pt.KeyParameters(nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)), "norm")
    _, x, y = sign_problem()

    def gap(batch_stats):
        plain, moved = (
            pt.learn_directions(keys, x, y, shifts=[shift], batch_stats=batch_stats)
            for shift in (lambda x: x, lambda x: x + 3)
        )
        return (plain - moved).abs().max()

    assert gap(True) < 1e-3 and gap(False) > 0.1


def test_directions_may_be_arrays_or_lists_and_are_copied():
    keys, given = problem()[0], DIRECTIONS.clone()
    searches = [pt.GuidedSearch(keys, each) for each in (given, given.double().numpy(), list(given), given.tolist())]
    given.zero_()
    assert all(torch.equal(search.directions, DIRECTIONS) for search in searches)


def test_bad_input():
    keys, (small, x, y) = problem()[0], sign_problem()
    for call, message in [
        (lambda: pt.GuidedSearch(keys, DIRECTIONS[0]), r"shape \[k, 9\]"),
        (lambda: pt.GuidedSearch(keys, DIRECTIONS[:0]), "k at least 1"),
        (lambda: pt.GuidedSearch(small, DIRECTIONS), "same key parameters"),
        (lambda: pt.GuidedSearch(keys, "blur"), "directions must be numbers"),
        (lambda: pt.GuidedSearch(keys, DIRECTIONS / 0), "NaN"),
        (lambda: pt.GuidedSearch(keys, 0 * DIRECTIONS), "all zero"),
        (lambda: pt.GuidedSearch(keys, DIRECTIONS, batch_size=5), "must be even"),
        (lambda: pt.GuidedSearch(keys, DIRECTIONS, step=0), "step must be"),
        (lambda: pt.CMAES(pt.KeyParameters(nn.Linear(1, 1), "bias")), "at least two"),
        (lambda: pt.CMAES(keys, batch_size=2), "at least 4"),
        (lambda: pt.learn_directions(small, x, y, shifts=[]), "one or more functions"),
        (lambda: pt.learn_directions(small, x, y, shifts=torch.neg), "a list"),
        (lambda: pt.learn_directions(small, x, y, shifts=["blur"]), "functions"),
        (lambda: pt.learn_directions(small, x, y, shifts=[torch.neg, Tensor.numpy]), r"shifts\[1\] returned a ndarray"),
        (lambda: pt.learn_directions(small, x, y, shifts=[lambda x: x[:3]]), r"shape \[3, 2\].*same 50 rows"),
        (lambda: pt.learn_directions(small, x, y, shifts=[torch.log]), "gave NaN"),
        (lambda: pt.learn_directions(small, x, shifts=[torch.neg]), "Labels are missing"),
    ]:
        with pytest.raises(pt.InputError, match=message):
            call()


def test_the_manual_example_gains_from_its_queries():
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "guided.md").read_text(), re.DOTALL)[0], names := {})
    scores = names["run"].history["mean"]
    assert names["holder"].spent == 100 and scores.iloc[-1] > scores.iloc[0] + 0.1


@pytest.fixture(scope="module")
def unit(tmp_path_factory):
    """The arguments that the CIFAR units share, with a small source network."""
    data, cpu = DataHandle("cifar10", None, (("test", 10), ("train", 456))), torch.device("cpu")
    path = tmp_path_factory.mktemp("weights") / "source"
    weights = cifar.pretrain(data, 4, 256, 15, 0, cpu)["weights"]
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path)
    return {"data": data, "source": Weights("source", path), "width": 4, "seed": 0, "device": cpu}


ROWS = {"corruption": "brightness", "support": 50, "holdout": 100, "batch_stats": 10}


@pytest.mark.parametrize(("method", "tuned"), [("Tent", {"rate": 0.1}), ("LCPS", {"step": 0.5})])
def test_a_rival_differs_from_notebook_05_by_its_setting_alone(unit, method, tuned):
    theirs = cifar.adapt(method=method, queries=10, **unit, **ROWS)["correct"]
    same, other = (guided.score(method=method, settings=each, queries=10, **unit, **ROWS) for each in ({}, tuned))
    assert torch.equal(same["correct"], theirs) and not torch.equal(other["correct"], theirs)


def test_a_direction_that_is_left_out_plays_no_part(unit, tmp_path):
    learnt = guided.learn(shifts=["speckle", "gamma"], rows=40, rate=0.3, batch_size=10, **unit)["weights"]

    def result(names, without):
        save_file({name: learnt[name] for name in names}, path := tmp_path / "-".join(names))
        options = {"directions": Weights("", path), "without": without, "queries": 4}
        return guided.score(method="Guided", settings={}, **options, **unit, **ROWS)

    left_out, never_learnt = result(["speckle", "gamma"], ["speckle"]), result(["gamma"], [])
    assert left_out["mix"] == never_learnt["mix"] and torch.equal(left_out["correct"], never_learnt["correct"])
