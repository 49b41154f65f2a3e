"""The runner, on notebooks of one cell. Most import nothing, so that their kernels start quickly."""

import nbformat
import pytest

from privtune.lab.engine import runner
from privtune.lab.engine.options import Options
from test_cli import privtune  # noqa: F401

PARAMETERS = "profile = 'laptop'\ndata = None\nseed = 0\ndevice = 'auto'\nrunner = {}"


def write_notebook(path, *sources, **metadata):
    cells = [nbformat.v4.new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})]
    cells += map(nbformat.v4.new_code_cell, sources)
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel, **metadata}), path)
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "{notebooks}").mkdir()
    monkeypatch.setattr(runner, "notebooks_folder", lambda: folder)
    return folder


def test_failing_notebooks_do_not_stop_the_others(privtune, folder):  # noqa: F811
    write_notebook(folder / "01_raises.ipynb", "1 / 0")
    dies = "import os, pathlib\npathlib.Path(runner['running']).write_text('train(seed=4)')\nos._exit(1)"
    write_notebook(folder / "02_dies.ipynb", dies)
    (folder / "03_damaged.ipynb").write_text("{")
    write_notebook(folder / "04_fine.ipynb", "print('hello', profile, seed, device)")
    status, output = privtune("run", "--out", folder / "{draft}", "--seed", 3, "--device", "cpu")
    summary = " ".join(output.partition("Summary")[2].split())
    assert status == 1 and "hello quick 3 cpu" in output
    for text in ("FAILED 01_raises", "ZeroDivisionError", "died while computing train(seed=4)", "FAILED 03", "ok 04"):
        assert text in summary
    assert (folder / "{draft}" / "executed" / "04_fine.ipynb").exists()


def test_a_notebook_may_ask_to_come_last_and_keeps_that_with_its_outputs(folder):
    last = write_notebook(folder / "01_summary.ipynb", "print(6 * 7)", privtune={"last": True}, other="noise")
    first = write_notebook(folder / "02_work.ipynb")
    assert not runner.has_outputs(last)
    runner.store_outputs(last)
    assert runner.has_outputs(last) and runner.select(None) == runner.select("1,2") == [first, last]
    assert set(nbformat.read(last, 4).metadata) == {"kernelspec", "language_info", "privtune"}


def test_only_an_unpublished_notebook_that_nobody_named_may_lack_its_records(folder):
    code = "class MissingData(Exception): ...\nraise MissingData('Get it.')"
    unpublished, published = (write_notebook(folder / name, code) for name in ("01_new.ipynb", "02_old.ipynb"))
    notebook = nbformat.read(published, 4)
    notebook.cells[1].outputs = [nbformat.v4.new_output("stream", text="read 1 stored record")]
    nbformat.write(notebook, published)

    def statuses(*paths):
        outcomes = runner.run_all(list(paths), Options(out=str(folder)), update=False, data_optional=False)
        return [each.status for each in outcomes]

    assert statuses(unpublished, published) == ["skipped", "FAILED"]
    assert statuses(unpublished) == ["FAILED"]
