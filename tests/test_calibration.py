"""A search works without tuning, or says that it did not."""

import warnings

import matplotlib.pyplot as plt
import psutil
import pytest
import torch
from torch import nn

import privtune as pt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def shifted(scale=1.0, rows=400, **options):
    """A linear model that has the rule half right, at any scale of its weights, and a holder of the true rule."""
    generator = torch.Generator().manual_seed(0)
    x, model = torch.randn(rows, 6, generator=generator), nn.Linear(6, 2)
    nn.utils.vector_to_parameters(scale * torch.eye(14)[6], model.parameters())
    keys = pt.KeyParameters(model)
    return keys, pt.DataHolder(keys, x, x[:, 0] + x[:, 1] > 0, **options), torch.randn(50, 6, generator=generator)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_a_calibrated_search_works_at_any_scale(scale):
    keys, holder, public = shifted(scale, budget=302)
    settings = pt.calibrate(keys, public, 300)
    assert settings["sigma"] == pytest.approx(scale * pt.calibrate(shifted()[0], public)["sigma"], rel=0.15)
    run = pt.tune(pt.PPS(keys, **settings), holder, check=True)
    assert run.start < 0.8 and run.end > 0.95 and holder.spent == 302


@pytest.mark.parametrize("regression", [False, True])
def test_sigma_moves_a_deep_model_by_half_its_margin(regression):
    model = nn.Sequential(nn.Linear(6, 30), nn.LayerNorm(30), nn.Tanh(), nn.Linear(30, 1))
    keys, x = pt.KeyParameters(model, "norm"), torch.randn(100, 6)
    candidates = pt.PPS(keys, pt.calibrate(keys, x, regression=regression)["sigma"], batch_size=100).ask()
    change = torch.stack([keys.apply(theta)(x) - model(x) for theta in candidates]).square().mean().sqrt()
    assert 0.35 < change / (model(x).std() if regression else model(x).abs().median()) < 0.7


def test_calibration_refuses_keys_that_change_nothing_and_rows_of_nan():
    model = nn.Linear(6, 2)
    model.unused = nn.Parameter(torch.ones(3))
    with pytest.raises(pt.InputError, match="lead to the output"):
        pt.calibrate(pt.KeyParameters(model, "unused"), torch.randn(9, 6))
    with pytest.raises(pt.InputError, match="NaN"):
        pt.calibrate(pt.KeyParameters(model, "weight"), torch.full((9, 6), torch.nan))


def test_a_check_is_paid_from_the_budget_and_changes_no_step():
    keys, holder, _ = shifted(budget=200)
    run = pt.tune(pt.PPS(keys, step=0.1, batch_size=10), holder, check=True)
    observer = shifted()[1]
    assert holder.spent == 192
    assert torch.equal(run.theta, pt.tune(pt.PPS(keys, step=0.1, batch_size=10), observer, 190).theta)
    assert [run.start, run.end] == observer(torch.stack([keys.vector(), run.theta])).tolist()
    with pytest.raises(pt.InputError, match="and the 2 of the check"):
        pt.tune(pt.PPS(keys, batch_size=10), observer, 11, check=True)


@pytest.mark.parametrize(
    ("scale", "settings", "check", "message"),
    [(1e6, {}, False, "flat"), (1e6, {}, True, "flat"), (1, {"step": 1e-4}, True, "within the noise")],
)
def test_a_run_that_did_nothing_says_so(scale, settings, check, message):
    keys, holder, _ = shifted(scale, budget=100)
    with pytest.warns(UserWarning, match=message):
        pt.tune(pt.PPS(keys, **settings), holder, check=check)


def test_the_same_gain_is_believed_on_many_rows_and_not_on_few():
    keys, holder, _ = shifted(rows=3000)
    run = pt.tune(pt.PPS(keys, 0.2, step=0.06), holder, 100, check=True)
    holder.rows = 5
    with pytest.warns(UserWarning, match="within the noise"):
        assert pt.tune(pt.PPS(keys, 0.2, step=0.06), holder, 100, check=True).end == run.end > run.start


def test_private_scores_widen_the_noise():
    keys, exact, _ = shifted(budget=100)
    runs = []
    for holder in (exact, shifted(budget=100, epsilon=0.1)[1]):
        with warnings.catch_warnings(action="ignore"):
            runs.append(pt.tune(pt.PPS(keys), holder, check=True))
    assert runs[1].noise > 3 * runs[0].noise


def test_a_run_plots_itself():
    keys, holder, _ = shifted(budget=100)
    run = pt.tune(pt.PPS(keys, step=0.1), holder, check=True)
    lines = {line.get_label(): list(line.get_ydata()) for line in run.plot().lines}
    plt.close()
    assert lines["a batch's mean"] == run.history["mean"].tolist() and lines["start and end"] == [run.start, run.end]


@pytest.mark.parametrize("kind", [pt.PPS, pt.LCPS, pt.RandomSearch, pt.CMAES])
def test_a_batch_too_large_for_memory_is_refused(kind, monkeypatch):
    memory = psutil.virtual_memory()._replace(total=2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(pt.InputError, match="Select fewer key parameters"):
        kind(pt.KeyParameters(nn.Linear(300, 300)), batch_size=10**4).ask()


def test_cma_es_survives_a_sigma_below_rounding_and_names_an_overflow():
    keys = pt.KeyParameters(nn.Linear(6, 2))
    search = pt.CMAES(keys, sigma=1e-12)
    for _ in range(3):
        search.tell(torch.rand(len(search.ask())))
    torch.testing.assert_close(search.ask(), keys.vector().expand(search.batch_size, -1))
    search = pt.CMAES(keys, sigma=1e33)
    with pytest.raises(pt.InputError, match="CMA-ES overflowed"):
        search.tell(torch.rand(len(search.ask())))
    assert torch.equal(search.theta, keys.vector())
