"""The wheel, and run_all.sh in a clone of its own."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from conftest import ROOT


def test_the_wheel_carries_the_notebooks_and_finds_them_outside_a_clone(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    [wheel] = builder.build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    code = "from privtune.lab.engine import runner; print(*runner.select(None), sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(site)}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True).splitlines()
    ours = sorted((ROOT / "notebooks").glob("*.ipynb"))
    assert ours and found == [str(site / "privtune" / "notebooks" / path.name) for path in ours]
    assert [Path(path).read_bytes() for path in found] == [path.read_bytes() for path in ours]


@pytest.fixture
def clone(tmp_path):
    """Enough of a clone for run_all.sh, at a path with spaces."""
    clone = tmp_path / "my clone"
    shutil.copytree(ROOT / "lib", clone / "lib")
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    return clone


def test_run_all_works_from_another_folder_and_passes_on_arguments_and_failure(clone, tmp_path):
    (python := tmp_path / "my python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    (tmp_path / "elsewhere").mkdir()
    done = subprocess.run(
        ["../my clone/run_all.sh", "--profile", "very large"],
        cwd=tmp_path / "elsewhere",
        # Without an index, a script that wrongly set up .venv could download nothing.
        env=os.environ | {"PYTHON": str(python), "PYTHONPATH": str(clone / "lib"), "PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stderr == "Error: Unknown profile 'very large'. Choose from: quick, laptop, paper.\n"
    assert done.returncode == 1 and not (clone / ".venv").exists()


def test_run_all_names_a_missing_python(clone):
    environment = os.environ | {"PYTHON": str(clone / "no python")}
    done = subprocess.run([clone / "run_all.sh"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "needs Python 3.11 or newer" in done.stderr


def test_run_all_uses_nothing_that_bash_3_2_lacks():
    newer = {
        "associative arrays and namerefs": r"\b(declare|local|typeset) -\w*[Agnlu]",
        "builtins": r"\b(mapfile|readarray|coproc|wait -n|globstar|lastpipe)\b",
        "case and quoting expansions": r"\$\{\w+(\[.*?\])?(\^|,|@\w)",
        "negative subscripts": r"\$\{\w+\[-",
        "redirections and case endings": r"\|&|&>>|;&",
        "tests of variables": r"\[ -v ",
    }
    script = (ROOT / "run_all.sh").read_text()
    assert [name for name, pattern in newer.items() if re.search(pattern, script)] == []


def test_the_citation_names_this_version():
    citation, project = yaml.safe_load((ROOT / "CITATION.cff").read_text()), (ROOT / "pyproject.toml").read_text()
    assert citation["version"] == tomllib.loads(project)["project"]["version"]
