from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import privtune as pt
from privtune.models import resnet26

SEARCHES = [pt.PPS, pt.LCPS, pt.RandomSearch]


def problem(budget=None, rows=400, **options):
    """A linear classifier that starts at chance, and a holder whose labels it can learn."""
    generator = torch.Generator().manual_seed(0)
    layer = nn.Linear(8, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[0.2, -0.2] * 4]), torch.zeros(1)
    keys, x = pt.KeyParameters(layer), torch.randn(rows, 8, generator=generator)
    return keys, pt.DataHolder(keys, x, x.sum(dim=1) > 0, budget=budget, **options)


def test_pps_takes_the_step_of_equation_4():
    keys, _ = problem()
    search = pt.PPS(keys, sigma=0.5, step=0.01, batch_size=4)
    delta = (search.ask() - keys.vector()) / 0.5
    torch.testing.assert_close(delta, -delta.flip(0))
    search.tell([0.9, 0.7, 0.9, 0.7])  # z-scores of 1, -1, 1, -1
    torch.testing.assert_close(search.theta, keys.vector() + 0.01 * (delta[0] - delta[1] + delta[2] - delta[3]) / 4)


def test_pps_without_pairs_or_z_scores():
    keys, _ = problem()
    search = pt.PPS(keys, sigma=1.0, step=1.0, batch_size=3, antithetic=False, z_score=False)
    delta = search.ask() - keys.vector()
    search.tell([3.0, 0.0, 6.0])
    torch.testing.assert_close(search.theta, keys.vector() + delta[0] + 2 * delta[2])


def test_weights_combine_scores_before_z_scoring():
    keys, _ = problem()
    scores = torch.rand(10, 2, dtype=torch.float64) * torch.tensor([1, 0.01])
    weighted, plain = pt.PPS(keys, batch_size=10, weights=(1, 0.8)), pt.PPS(keys, batch_size=10)
    weighted.ask(), plain.ask()
    weighted.tell(scores), plain.tell(scores[:, 0] + 0.8 * scores[:, 1])
    torch.testing.assert_close(weighted.theta, plain.theta)


@pytest.mark.parametrize("kind", SEARCHES)
def test_flat_scores_take_no_step(kind):
    keys, _ = problem()
    search = kind(keys)
    for _ in range(3):
        search.tell([0.847] * len(search.ask()))
    assert torch.equal(search.theta, keys.vector())


@pytest.mark.parametrize("kind", SEARCHES)
def test_searches_learn(kind):
    keys, holder = problem(budget=1000)
    run = pt.tune(kind(keys, **({} if kind is pt.RandomSearch else {"step": 0.03})), holder)
    before, after = problem()[1](torch.stack([keys.vector(), run.theta]))
    assert before < 0.6 and after > 0.9


@given(kind=st.sampled_from(SEARCHES), budget=st.integers(6, 80), batch=st.sampled_from([2, 4, 6]))
def test_the_budget_is_used_and_never_passed(kind, budget, batch):
    keys, holder = problem(budget, rows=20)
    search = pt.LCPS(keys, batch_size=batch + 7, divisor=2) if kind is pt.LCPS else kind(keys, batch_size=batch)
    run = pt.tune(search, holder)
    assert run.history.queries.iloc[-1] == holder.spent == budget - budget % (2 if kind is pt.LCPS else batch)


@pytest.mark.parametrize("kind", SEARCHES)
def test_a_search_depends_on_its_own_seed_alone(kind):
    def result(seed, global_seed):
        keys, holder = problem(60)
        torch.manual_seed(global_seed)
        return pt.tune(kind(keys, seed=seed), holder).theta

    assert torch.equal(result(1, 1), result(1, 2))
    assert not torch.equal(result(1, 1), result(2, 1))


@pytest.mark.parametrize("kind", SEARCHES)
def test_a_saved_search_goes_on_as_an_unbroken_one(kind, tmp_path):
    keys, holder = problem()
    unbroken, resumed = kind(keys, sigma=0.2, seed=3), kind(keys)
    pt.tune(unbroken, holder, queries=30)
    waiting = unbroken.ask()
    unbroken.save(tmp_path / "state.safetensors")
    resumed.load(tmp_path / "state.safetensors")
    assert torch.equal(resumed.ask(), waiting)
    assert torch.equal(*(pt.tune(search, holder, queries=60).theta for search in (unbroken, resumed)))


@pytest.mark.parametrize("kind", SEARCHES)
def test_states_of_format_1_still_open(kind):
    keys, holder = problem()
    fresh, stored = kind(keys, seed=3), kind(keys)
    pt.tune(fresh, holder, queries=30)
    stored.load(Path(__file__).parent / "formats" / f"{kind.__name__}-1.safetensors")
    torch.testing.assert_close(*(pt.tune(search, holder, queries=20).theta for search in (fresh, stored)))


def test_a_state_of_something_else_is_refused(tmp_path):
    keys, _ = problem()
    pt.PPS(keys).save(tmp_path / "pps")
    (tmp_path / "junk").write_text("junk")
    for search, name in [
        (pt.LCPS(keys), "pps"),
        (pt.PPS(pt.KeyParameters(nn.Linear(2, 2))), "pps"),
        (pt.PPS(keys), "junk"),
    ]:
        with pytest.raises(pt.InputError, match=name):
            search.load(tmp_path / name)


def test_snapshots_are_the_answers_after_at_most_that_many_queries():
    keys, holder = problem()
    run = pt.tune(pt.PPS(keys, batch_size=10), holder, queries=50, checkpoints=[0, 25, 50, 99])
    assert torch.equal(run.snapshots[0], keys.vector())
    assert torch.equal(run.snapshots[25], pt.tune(pt.PPS(keys, batch_size=10), holder, queries=20).theta)
    assert torch.equal(run.snapshots[50], run.theta) and torch.equal(run.snapshots[99], run.theta)


@pytest.mark.parametrize(
    ("scores", "message"),
    [([float("nan")] * 4, "NaN"), ([0.1] * 3, "one score each"), ([[0.1, 0.2]] * 4, "weights=")],
)
def test_refused_scores_lose_nothing(scores, message):
    search = pt.PPS(problem()[0], batch_size=4)
    asked = search.ask()
    with pytest.raises(pt.InputError, match=message):
        search.tell(scores)
    assert torch.equal(search.ask(), asked)


def test_bad_settings():
    keys, holder = problem(budget=9)
    for call, message in [
        (lambda: pt.PPS(keys, batch_size=7), "must be even"),
        (lambda: pt.PPS(keys, sigma=0), "sigma must be"),
        (lambda: pt.PPS(keys).tell([1.0]), r"Call ask\(\)"),
        (lambda: pt.tune(pt.PPS(keys, batch_size=10), holder), "less than one batch of 10"),
        (lambda: pt.tune(pt.PPS(keys), problem()[1]), "Give the holder a budget"),
    ]:
        with pytest.raises(pt.InputError, match=message):
            call()
    assert holder.spent == 0


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(16, 1, bias=False) for _ in range(5))

    def forward(self, x):
        return sum(branch(x[:, number]) for number, branch in enumerate(self.branches))


@pytest.mark.parametrize("planted", range(5))
def test_lcps_finds_the_planted_layer(planted):
    model, x = Branches(), 0.02 * torch.randn(500, 5, 16)
    x[:, planted] *= 50
    model.branches[planted].weight.data += 0.1
    keys = pt.KeyParameters(model, "*")
    holder = pt.DataHolder(keys, x, x[:, planted].sum(dim=1) > 0)
    shares = {}
    for importance in (True, False):
        search = pt.LCPS(keys, step=0.05, batch_size=60, divisor=4, importance=importance)
        pt.tune(search, holder, queries=600)
        shares[importance] = search.queries[planted] / 600
    assert shares[True] > 0.45 and 0.1 < shares[False] < 0.3


def test_lcps_sweeps_in_order_then_recycles_what_is_left():
    keys = pt.KeyParameters(nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 6, bias=False)), "*")
    search, batches = pt.LCPS(keys, divisor=4, batch_size=13), []
    for _ in range(6):
        candidates = search.ask()
        varied = [bool((candidates[:, part] != search.theta[part]).any()) for part in keys.layers.values()]
        assert sum(varied) == 1
        batches.append((varied.index(True), len(candidates)))
        search.tell(torch.rand(len(candidates)))
    assert batches[:2] == batches[3:5] == [(0, 4), (1, 6)]
    assert (batches[2][1], batches[5][1]) == (2, 4)  # of 3 spare queries a round, the odd one is carried over


def test_lcps_units_follow_layer_size():
    units = pt.LCPS(pt.KeyParameters(resnet26(64), "norm")).units
    assert (len(units), sum(units), set(units)) == (54, 252, {2, 4, 8})
