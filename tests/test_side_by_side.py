"""Runs that share a results folder, and runs that are stopped."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest

from privtune.lab import Lab, above, grid
from privtune.lab.intervals import Estimate
from test_cluster import GATED, listen, started, stored, until
from test_records import define
from test_runner import write_notebook

# A unit that keeps a checkpoint, waits for the file `go`, and needs the checkpoint again.
CHECKPOINTED = """
import time
from pathlib import Path
def unit(name, folder, workspace):
    found = sorted(path.name for path in workspace.glob("*.checkpoint"))
    (workspace / f"{name}.checkpoint").write_text(name)
    while not (Path(folder) / "go").exists():
        time.sleep(0.05)
    return {"found": found, "kept": (workspace / f"{name}.checkpoint").read_text()}
"""


@pytest.fixture
def pool(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        yield threads
        (tmp_path / "go").touch()


@pytest.fixture
def launch(tmp_path):
    """Starts `privtune run` on one notebook, which runs the gated unit. Its output goes to `process.log`."""
    write_notebook(
        tmp_path / "01_gated.ipynb",
        GATED,
        "from privtune.lab import Lab, grid\nlab = Lab('01_gated', profile=profile, **runner)\n"
        f"lab.run(unit, grid(n=range(3)), folder={str(tmp_path)!r}, gated=[1, 2])\nlab.finish()",
    )
    # A test run that was started in the background passes on an ignored SIGINT, so the usual handler is set.
    # conftest.py explains the first line.
    (tmp_path / "command.py").write_text(
        "import pathlib, signal, sys; sys.modules['rfc3987_syntax'] = None\n"
        "from privtune import cli\nfrom privtune.lab.engine import runner\n"
        "if __name__ == '__main__':\n"
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "    runner.notebooks_folder = pathlib.Path.cwd\n"
        "    cli.main()\n"
    )
    processes = []

    def start(*words):
        log = tmp_path / f"{len(processes)}.log"
        with log.open("w") as file:
            command = [sys.executable, "command.py", "run", "--out", tmp_path / "out", *words]
            processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=file))
        processes[-1].log = log
        return processes[-1]

    yield start
    (tmp_path / "go").touch()
    for process in processes:
        process.kill()
        process.wait()


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigterm_ends_the_kernel_and_its_workers_and_keeps_finished_units(launch, tmp_path):
    run = launch("--workers", "2")
    until(lambda: started(tmp_path, 1) and started(tmp_path, 2))
    family = psutil.Process(run.pid).children(recursive=True)
    assert set(started(tmp_path)) < {process.pid for process in family}
    run.terminate()
    assert run.wait(300) == 143
    until(lambda: all(map(gone, family)))
    assert "Stopped." in run.log.read_text() and "Traceback" not in run.log.read_text()
    assert len(stored(tmp_path / "out")) == 1


def test_a_second_run_of_a_notebook_waits_and_takes_over_after_ctrl_c(launch, tmp_path):
    first = launch()
    [kernel] = map(psutil.Process, until(lambda: started(tmp_path, 1)))
    second = launch()
    until(lambda: "Waiting for another run of 01_gated" in second.log.read_text())
    assert len(started(tmp_path, 1)) == 1
    first.send_signal(signal.SIGINT)
    assert first.wait(300) == 130 and gone(kernel)
    assert "Stopped." in first.log.read_text() and "Traceback" not in first.log.read_text()
    (tmp_path / "go").touch()
    assert second.wait(300) == 0 and "read 1 stored record(s), computed 2" in second.log.read_text()
    nbformat.validate(nbformat.read(tmp_path / "out" / "executed" / "01_gated.ipynb", 4))


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_verify_takes_two_notebooks_at_a_time_stops_both_and_reports_each(launch, tmp_path):
    code = (tmp_path / "01_gated.ipynb").read_text()
    (tmp_path / "02_gated.ipynb").write_text(code.replace("01_gated", "02_gated").replace("range(3)", "[2]"))
    (tmp_path / "go").touch()
    for name, numbers in (("01_gated", range(3)), ("02_gated", [2])):
        lab = Lab(name, out=str(tmp_path / "out"))
        lab.run(define(tmp_path, GATED), grid(n=numbers), folder=str(tmp_path), gated=[1, 2])
    for path in [tmp_path / "go", *tmp_path.glob("*.started")]:
        path.unlink()

    run = launch("--verify")
    until(lambda: len(set(started(tmp_path))) == 2)
    family = psutil.Process(run.pid).children(recursive=True)
    run.terminate()
    assert run.wait(300) == 143
    until(lambda: all(map(gone, family)))
    assert "Stopped." in run.log.read_text() and "Traceback" not in run.log.read_text()

    (tmp_path / "go").touch()
    records = {path: json.loads(path.read_text()) for path in tmp_path.glob("out/records/*/*.json")}
    [edited] = [path for path, record in records.items() if record["arguments"]["n"] == 0]  # only 01 has it
    edited.write_text(json.dumps(records[edited] | {"result": {"square": 5}}))
    run = launch("--verify")
    assert run.wait(300) == 1
    reports, _, summary = " ".join(run.log.read_text().split()).partition("Summary")
    assert "== 02_gated (quick) unit: checked 1 checksum(s): no problem(s). unit: recomputed 1" in reports
    assert summary.index("FAILED 01_gated") < summary.index("was edited") < summary.index("ok 02_gated")


def test_fresh_discards_checkpoints_once_and_never_under_a_running_unit(tmp_path, pool, monkeypatch):
    unit = define(tmp_path, CHECKPOINTED)
    said = listen(monkeypatch)

    def run(name, **options):
        return Lab(name, out=str(tmp_path), **options).run(unit, name=name, folder=str(tmp_path)).iloc[0]

    first = pool.submit(run, "a")
    until((tmp_path / "cache" / "work" / "a.checkpoint").exists)
    # A unit without checkpoints neither waits nor discards any.
    Lab("plain", out=str(tmp_path), fresh=True).run(define(tmp_path, "def unit():\n    return {}\n"))
    second = pool.submit(run, "b", fresh=True, run="one")
    until(lambda: "--fresh is waiting" in said.getvalue())
    (tmp_path / "go").touch()
    assert first.result().kept == "a" and second.result().found == []
    assert run("c", fresh=True, run="two").found == []
    assert run("d", fresh=True, run="one").found == ["c.checkpoint"]


def test_runs_that_compute_the_same_unit_go_on_from_the_same_record(tmp_path, pool):
    code = GATED.replace("os.getpid()", "time.monotonic_ns()").replace("n * n", "os.urandom(8).hex()")
    unit, labs = define(tmp_path, code), [Lab("test", out=str(tmp_path)) for _ in range(2)]
    runs = [pool.submit(lab.run, unit, grid(n=[0]), folder=str(tmp_path), gated=[0]) for lab in labs]
    until(lambda: len(started(tmp_path)) == 2)
    (tmp_path / "go").touch()
    squares = [run.result().square[0] for run in runs]
    assert squares == [record.result["square"] for record in stored(tmp_path).values()] * 2


def test_notebooks_that_finish_together_keep_each_others_claims(tmp_path, pool):
    labs = [Lab(f"{number:02}_a", out=str(tmp_path)) for number in range(16)]
    for lab in labs:
        lab.claim(f"id-{lab.name}", "It rises", Estimate(2, 1, 3, "seeds"), above(0))
    list(pool.map(Lab.finish, labs))
    assert pd.read_csv(tmp_path / "claims.csv").notebook.tolist() == [lab.name for lab in labs]
    assert all(f"## {lab.name}" in Path(tmp_path, "README.md").read_text() for lab in labs)
