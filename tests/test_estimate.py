"""--estimate, with made-up speeds wherever a number is checked."""

import time

import pytest
from typer.testing import CliRunner

from privtune.cli import app
from privtune.lab import summary
from privtune.lab.engine import estimate, runner
from privtune.lab.engine.estimate import speeds
from privtune.lab.engine.options import Options


@pytest.fixture
def steady(monkeypatch):
    """Every row takes a millisecond to train on, and a last layer or an adversary takes no time."""
    speed = speeds.Speed(train=1e-3, predict=1e-4, weights=10**6, activations=1000)
    for name in ("tabular", "text", "resnet", "resnet50"):
        monkeypatch.setattr(speeds, name, lambda *_, **__: speed)
    for name in ("adversary", "audit", "last_layer_search"):
        monkeypatch.setattr(speeds, name, lambda *_: 0)
    monkeypatch.setattr(speeds, "face", lambda *_: (speed, 64))


def test_shared_work_counts_for_the_first_notebook(steady):
    both, alone = (dict(estimate.costs(runner.select(only), Options())) for only in ("02,03", "03"))
    training = 4 * (400 + 20) * 43832 * 1e-3
    assert [cost.seconds for cost in (*both.values(), *alone.values())] == pytest.approx([training, 0, training])


def test_every_experiment_is_estimated_and_grows_with_the_profile(steady):
    small, large = (dict(estimate.costs(runner.select(None), Options(name))) for name in ("quick", "paper"))
    assert set(small) == set(summary.RESULTS)
    unaffected = {"03_adult_fairness"}  # it trains nothing of its own
    assert {name for name in small if not large[name].seconds > small[name].seconds > 0} == unaffected


def test_only_missing_data_counts_as_a_download(steady, tmp_path):
    (tmp_path / "adult").mkdir()
    (tmp_path / "adult" / "adult.csv").touch()
    last = list(estimate.report(runner.select("02,05,06"), Options("paper", data=str(tmp_path))))[-1]
    assert last.endswith("3.05  cifar10, cifar10c")


def test_set_up_is_left_out_of_a_step(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert speeds.per_step(lambda steps: clock.__setitem__(0, clock[0] + 0.2 + 0.004 * steps)) == pytest.approx(0.004)


def test_the_command_times_real_steps_and_runs_no_notebook(tmp_path):
    result = CliRunner().invoke(app, ["run", "--estimate", "--only", "01,05,07", "--out", str(tmp_path / "out")])
    assert result.exit_code == 0 and not (tmp_path / "out").exists()
    rows = [line.split() for line in result.output.splitlines()[-4:]]
    assert [row[0][:3] for row in rows] == ["01_", "05_", "07_", "all"] and float(rows[-1][2]) > 0
