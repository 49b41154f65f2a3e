"""The wheel, and run_all.sh in a clone of its own."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from conftest import ROOT
from test_runner import write_notebook


def test_the_wheel_carries_the_notebooks_and_finds_them_outside_a_clone(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    [wheel] = builder.build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    code = "from privtune.lab import notebooks_folder; print(*sorted(notebooks_folder().glob('*.ipynb')), sep='\\n')"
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
    (clone / "lib" / "privtune" / "__init__.py").write_text("")  # a stub of the command, which need not load torch
    (clone / "lib" / "privtune" / "__main__.py").write_text("import os, sys; sys.exit(f'{os.getcwd()} {sys.argv[1:]}')")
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
    assert done.stderr == f"{tmp_path / 'elsewhere'} ['run', '--profile', 'very large']\n"
    assert done.returncode == 1 and not (clone / ".venv").exists()


def test_run_all_names_a_missing_python(clone):
    environment = os.environ | {"PYTHON": str(clone / "no python")}
    done = subprocess.run([clone / "run_all.sh"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "needs Python 3.11 or newer" in done.stderr


def fake_python(path, script):
    """A program that passes for Python. It logs its arguments, and answers by the shell cases in `script`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "$ONEDNN_MAX_CPU_ISA $*" >> "$LOG"\ncase "$*" in\n{script}\nesac\n')
    path.chmod(0o755)
    return path


def calls(clone, python, *words):
    environment = os.environ | {"PYTHON": str(python), "LOG": str(clone / "log"), "ONEDNN_MAX_CPU_ISA": ""}
    done = subprocess.run([clone / "run_all.sh", *words], env=environment, capture_output=True, text=True, check=True)
    return (clone / "log").read_text().splitlines(), done.stdout + done.stderr


@pytest.mark.parametrize("status", [0, 1])
def test_set_up_falls_back_to_the_ranges_and_says_so(clone, status):
    cases = f'"- "*) exit 1;;\n*--constraint*) exit {status};;\n*sys.executable*) echo "$0";;'
    log, said = calls(clone, fake_python(clone / ".venv" / "bin" / "python", cases))
    assert ["--constraint" in line for line in log if "pip install" in line] == [True, False][: 1 + status]
    assert ("do not install here" in said) == bool(status) and log[-1].endswith("privtune run")


def test_the_test_command_repeats_convolutions_under_avx2_and_compares_only_stored_outputs(clone):
    (clone / "notebooks").mkdir()
    shutil.copy(ROOT / "notebooks" / "00_overview.ipynb", clone / "notebooks")
    write_notebook(clone / "notebooks" / "01_new.ipynb", "print(1)")
    log, said = calls(clone, fake_python(clone / "python", '*sys.executable*) echo "$0";;'), "test")
    assert [line for line in log if line.startswith("AVX2")] == ["AVX2 -m pytest tests/test_convolutions.py"]
    assert log[-1].endswith("--nbval-current-env notebooks/00_overview.ipynb") and "01_new.ipynb" in said


def test_the_test_command_fails_with_mypy_though_that_runs_in_the_background(clone):
    with pytest.raises(subprocess.CalledProcessError) as caught:
        calls(clone, fake_python(clone / "python", '*sys.executable*) echo "$0";;\n*mypy) exit 7;;'), "test")
    assert caught.value.returncode == 7


def test_the_citation_names_this_version():
    citation, project = yaml.safe_load((ROOT / "CITATION.cff").read_text()), (ROOT / "pyproject.toml").read_text()
    assert citation["version"] == tomllib.loads(project)["project"]["version"]
