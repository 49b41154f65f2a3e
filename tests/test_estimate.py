"""--estimate, on records whose seconds are known."""

import json

import pytest
from torch.utils.flop_counter import FlopCounterMode

from privtune.lab import Lab, grid
from privtune.lab.engine import costs, runner
from test_adult import PLAIN, read
from test_cli import privtune  # noqa: F401
from test_records import define, edit
from test_runner import write_notebook

UNITS = """
import torch
def unit(data, epochs, width, seed, hidden=1):
    return {"weights": {"w": torch.full((250_000,), float(seed))}}
"""
HOUR = 3600


@pytest.fixture
def out(tmp_path):
    """A results folder in which `unit` took an hour for each of two seeds, and left a network of 1 MB."""
    read(tmp_path, PLAIN)
    lab = Lab("01_first", out=str(tmp_path / "out"), data=str(tmp_path))
    lab.run(define(tmp_path, UNITS), grid(seed=[0, 1]), data=lab.dataset("adult"), epochs=10, width=2)
    for path in tmp_path.glob("out/records/*/*.json"):
        edit(path, lambda record: record["provenance"].update(seconds=HOUR, device="cpu: any"), cover_up=True)
    return tmp_path / "out"


@pytest.fixture
def rehearse(out, tmp_path):
    def run(code=UNITS, profile="laptop", dataset=("adult", {}), **arguments):
        lab = Lab("01_first", profile=profile, out=str(out), estimate=str(tmp_path), run="now")
        data = lab.dataset(dataset[0], **dataset[1])
        rows = lab.run(define(tmp_path, code), grid(seed=[0, 5]), data=data, **{"epochs": 10, "width": 2} | arguments)
        assert rows.weights.nunique() == 2
        return json.loads((tmp_path / costs.LEDGER).read_text().splitlines()[-2])

    return run


def test_a_recorded_unit_costs_what_it_did(rehearse):
    cost = rehearse()
    assert (cost["seconds"], cost["scaled"], cost["data"]) == (HOUR, False, ["adult"])
    assert cost["disk"] == pytest.approx(1e6, rel=0.01)


def test_other_sizes_are_scaled_and_those_that_cannot_be_are_named(rehearse, monkeypatch):
    monkeypatch.setattr(costs, "yardstick", lambda width, pixels, device: width + 1)
    cost = rehearse(epochs=70, width=8, hidden=9)
    assert (cost["seconds"], cost["scaled"], cost["ignored"]) == (7 * 3 * HOUR, True, ["hidden"])
    assert cost["disk"] == pytest.approx(16e6, rel=0.01)


def test_memory_grows_with_the_images_that_would_be_read(rehearse):
    few, many = (rehearse(dataset=("fairface", {"size": 100, "train": rows}))["memory"] for rows in (10, 10**6))
    assert many - few == pytest.approx(2 * 3e10, rel=0.01)


def test_the_yardstick_has_the_width_and_pixels_that_are_asked_for(monkeypatch):
    def arithmetic(work, **_):
        with FlopCounterMode(display=False) as counter:
            work()
        return [counter.get_total_flops()]

    monkeypatch.setattr(costs.timeit, "repeat", arithmetic)
    small, large = (costs.yardstick.__wrapped__(*shape, "cpu") for shape in ((4, 32), (8, 64)))
    assert large / small == pytest.approx(16, rel=0.05)


def test_quick_is_computed_in_the_scratch_folder(rehearse, out, tmp_path):
    assert rehearse(profile="quick")["seconds"] == 0  # the notebook's own time includes it
    assert len(list(tmp_path.glob("records/*/*.json"))) == len(list(out.glob("records/*/*.json"))) == 2


def test_a_renamed_copy_is_estimated_without_data_and_says_where_it_stopped(privtune, out, monkeypatch):  # noqa: F811
    write_notebook(
        out.parent / "20_copy.ipynb",
        UNITS,
        "from privtune.lab import Lab, grid\nlab = Lab('20_copy', profile=profile, data=data, **runner)\n"
        "for _ in range(2):  # the same units count once\n"
        "    lab.run(unit, grid(seed=range(5)), data=lab.dataset('adult'), epochs=200, width=2)\n"
        "def novel():\n    return {}\nlab.run(novel)",
    )
    monkeypatch.setattr(runner, "notebooks_folder", lambda: out.parent)
    before = sorted(out.rglob("*"))
    status, output = privtune("run", "--estimate", "--profile", "paper", "--out", out)
    name, hours, _, disk, _, data = output.splitlines()[-1].split()
    assert (status, name, hours, disk, data) == (0, "all", "100", "0.01", "adult")
    assert "10 of 10 units are scaled" in output and "novel has no record to judge by" in output
    assert sorted(out.rglob("*")) == before
