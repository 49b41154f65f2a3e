"""The benchmarks still run, and compare like with like. Their times are not looked at."""

import re
from importlib import import_module

import pytest

from conftest import ROOT
from privtune.errors import InputError


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("run")


def test_the_table_has_a_row_for_each_and_the_sweeps_agree(benchmarks, capsys):
    benchmarks.main(["sweep", "whole", "fairface"], small=True)
    output = capsys.readouterr().out
    assert len(re.findall(r"^\|.* times faster \| [\d.]+ times faster \|", output, re.MULTILINE)) == 2
    assert float(re.search(r"differ by at most (\S+)\.$", output, re.MULTILINE)[1]) < 1e-4
    assert "times as long" in output and "at most 0 rows apart" in output
    assert "A 10-trial FairFace search" in output and "stock search ran 10 trials" in output


def test_every_side_on_adult_improves_the_model(benchmarks, capsys):
    pytest.importorskip("evotorch")
    benchmarks.main(["adult"], small=True)
    notes = re.findall(r"^- Adult.*", capsys.readouterr().out, re.MULTILINE)
    assert len(notes) == 3 and all("at most 0 rows apart" in note for note in notes)
    start, *ends = map(float, re.findall(r"([\d.]+)%", notes[0]))
    assert len(ends) == 4 and min(ends) > start


def test_an_unknown_name_and_missing_data_are_named(benchmarks):
    with pytest.raises(InputError, match="Choose from: adult, sweep"):
        benchmarks.main(["all"])
    with pytest.raises(InputError, match=r"scaling was not measured\. Missing adult\.data"):
        benchmarks.main(["scaling"])
