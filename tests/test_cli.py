import json
import sys

import pytest
from typer.testing import CliRunner

from privtune import cli
from privtune.lab.engine import runner
from test_adult import PLAIN, read


@pytest.fixture
def privtune(monkeypatch, capsys):
    """Run the command in this process, and return its exit status or message, and what it printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["privtune", *map(str, words)])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --profile huge", "Unknown profile 'huge'. Choose from: quick, laptop, paper"),
        ("run --only 02,77", "Unknown notebook '77'. Choose from: 00_overview"),
        ("run --device cuda:99", "not available"),
        ("run --only=", "--only is empty"),
        ("run --only ,", "--only is empty"),
        ("run --only .", "Unknown notebook"),
        ("run --workers 0", "1 or more"),
        ("run --scheduler=", "--scheduler is empty"),
        ("run --scheduler 127.0.0.1:port", "Give it as tcp://HOST:PORT"),
        ("run --scheduler 127.0.0.1:port --workers 2", "Leave out --workers"),
        ("run --scheduler 127.0.0.1:port --device cuda:1", "each worker takes its own device"),
        ("run --adopt", "needs --verify"),
        ("run --fresh --verify", "Use one of them"),
        ("run --update-notebooks", "--profile laptop"),
        ("data mnist", "Unknown data set 'mnist'"),
        ("data adult", "Missing adult.data and adult.test"),
    ],
)
def test_bad_input_gets_one_message(privtune, words, message):
    status, output = privtune(*words.split())
    assert message in status and output == ""


def test_notebooks_are_chosen_by_number_or_name():
    assert [path.stem[:2] for path in runner.select("3, 01_toy_gaussians,notebooks/02_adult.ipynb,03")] == [
        "01",
        "02",
        "03",
    ]


def test_data_prints_json(privtune, tmp_path):
    expected = read(tmp_path, PLAIN).fingerprint
    status, output = privtune("data", "adult", "--data", tmp_path, "--json")
    summary = json.loads(output)
    assert (status, summary["rows"], summary["classes"], summary["fingerprint"]) == (
        0,
        6,
        {"<=50K": 4, ">50K": 2},
        expected,
    )


def test_audit_is_a_command(privtune, tmp_path):
    rows = (f"{row % 2 + row / 1000},{row % 7 / 7},{'ab'[row % 2]}\n" for row in range(80))
    (tmp_path / "faces.csv").write_text("e0,e1,group\n" + "".join(rows))
    status, output = privtune("audit", tmp_path / "faces.csv", "--private", "group", "--json")
    assert status == 0 and json.loads(output)["rows"] == 80 and json.loads(output)["risk"] > 0.4


@pytest.mark.parametrize("words", ["run --out=", "data adult --data="])
def test_an_empty_folder_name_is_refused(words):
    done = CliRunner().invoke(cli.app, words.split())
    assert done.exit_code == 2 and "is empty" in done.output
