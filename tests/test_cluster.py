"""A real scheduler and worker processes on loopback, and what a run does when they misbehave."""

import asyncio
import io
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import pytest
import torch
from dask.distributed import Client

from conftest import ROOT
from privtune.errors import InputError
from privtune.lab import Lab, grid
from privtune.lab.engine import cluster, workers
from privtune.lab.engine.locks import present
from privtune.lab.engine.records import read_record
from privtune.lab.engine.remote import Expected, library_digest
from privtune.lab.engine.units import make_units
from privtune.lab.handles import DataHandle
from privtune.lab.steps.adult import pretrain
from test_adult import PLAIN, read
from test_cli import privtune  # noqa: F401
from test_records import define

# A unit that notes its process, and then waits until the file `go` exists.
GATED = """
import os, time
from pathlib import Path
def unit(n, folder, gated):
    (Path(folder) / f"{n}.{os.getpid()}.started").touch()
    while n in gated and not (Path(folder) / "go").exists():
        time.sleep(0.05)
    return {"square": n * n}
"""


def until(condition):
    """The condition's value, once it is true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def listen(monkeypatch):
    """What any thread writes to stderr from now on."""
    monkeypatch.setattr(sys, "stderr", said := io.StringIO())
    return said


def started(folder, n="*"):
    """The processes that have begun the gated unit `n`."""
    return [int(path.name.split(".")[1]) for path in folder.glob(f"{n}.*.started")]


def stored(folder):
    return {path.relative_to(folder): read_record(path) for path in folder.glob("records/*/*.json")}


class Processes:
    """A scheduler, and the workers that have been added to it."""

    def __init__(self, folder):
        self.folder, self.all = folder, []
        file = folder / "scheduler.json"
        self.scheduler = self._start(
            "scheduler", "--port=0", "--dashboard-address=127.0.0.1:0", f"--scheduler-file={file}"
        )
        self.address = until(lambda: file.exists() and re.search(r'"(tcp://.+?)"', file.read_text()))[1]

    def _start(self, *words):
        command = [sys.executable, "-m", "dask", *words, "--host=127.0.0.1", "--no-dashboard"]
        with (self.folder / "log").open("a") as log:
            self.all.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        return self.all[-1]

    def add_worker(self, threads=1):
        options = [f"--nthreads={threads}", "--no-nanny", "--memory-limit=0", "--dashboard-address=127.0.0.1:0"]
        return self._start("worker", self.address, *options, f"--local-directory={self.folder}")

    def fill(self, count):
        for _ in range(count - sum(process.poll() is None for process in self.all[1:])):
            self.add_worker()
        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(count, timeout=300)

    def stop(self):
        for process in self.all:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    yield (processes := Processes(tmp_path_factory.mktemp("cluster")))
    processes.stop()


@pytest.fixture
def address(shared):
    shared.fill(2)
    return shared.address


@pytest.fixture
def background(tmp_path):
    with ThreadPoolExecutor() as pool:
        yield pool.submit
        (tmp_path / "go").touch()


def run(function, calls, fixed=None, **options):
    lab = Lab("test", **options)
    try:
        return lab.run(function, calls, **fixed or {})
    finally:
        lab.finish()


def test_records_equal_a_serial_runs_and_verify_on_the_cluster(address, tmp_path, capsys):
    score = define(
        tmp_path,
        "import privtune as pt\nfrom privtune.lab.steps.adult import last_layer_and_target\n"
        "def unit(data, source, seed, device, workspace):\n"
        "    keys, target = last_layer_and_target(data, source, device)\n"
        "    holder = pt.DataHolder(keys, target.x, target.y, budget=40)\n"
        "    return {'theta': pt.tune(pt.PPS(keys, batch_size=10, seed=seed), holder).theta}\n",
    )
    for name, options in (
        ("here", {}),
        ("there", {"scheduler": address}),
        ("here", {"scheduler": address, "verify": True}),
    ):
        lab = Lab("test", profile="quick", device="cpu", out=str(tmp_path / name), **options)
        adult = lab.dataset("adult")
        source = lab.run(pretrain, data=adult, epochs=1, network=0).weights[0]
        lab.run(score, grid(seed=range(4)), data=adult, source=source)
        lab.finish()
    here, there = (
        {path: (r.result, r.provenance["data"], r.provenance["weights"]) for path, r in stored(tmp_path / name).items()}
        for name in ("here", "there")
    )
    assert len(here) == 5 and here == there
    assert "pretrain, unit: recomputed 4 unit(s): no problem" in capsys.readouterr().out


def test_each_worker_reads_the_data_once_and_a_lone_unit_goes_to_one_too(address, tmp_path):
    read(tmp_path, PLAIN)
    unit = define(
        tmp_path,
        "import os, uuid\ndef unit(data, n):\n"
        "    return {'process': os.getpid(), 'copy': vars(data.load()).setdefault('tag', uuid.uuid4().hex)}\n",
    )
    fixed, options = {"data": DataHandle("adult", tmp_path)}, {"out": str(tmp_path / "out"), "scheduler": address}
    rows = run(unit, grid(n=range(8)), fixed, **options)
    assert rows.process.nunique() == rows["copy"].nunique() == 2
    assert run(unit, grid(n=[9]), fixed, **options).process[0] in set(rows.process) - {os.getpid()}


def test_a_unit_that_raises_costs_nothing_of_the_one_beside_it(address, tmp_path, background, monkeypatch):
    unit = define(tmp_path, GATED.replace("n * n", "1 / n"))
    fixed = {"folder": str(tmp_path), "gated": [1]}
    said = listen(monkeypatch)
    running = background(run, unit, grid(n=range(4)), fixed, out=str(tmp_path), scheduler=address)
    until(lambda: "Finishing the 1 beside it" in said.getvalue())
    (tmp_path / "go").touch()
    with pytest.raises(ZeroDivisionError):
        running.result()
    assert [record.result for record in stored(tmp_path).values()] == [{"square": 1}]


def test_a_worker_killed_mid_unit_loses_nothing(address, shared, tmp_path, background):
    fixed = {"folder": str(tmp_path), "gated": [0]}
    running = background(run, define(tmp_path, GATED), grid(n=range(5)), fixed, out=str(tmp_path), scheduler=address)
    [victim] = until(lambda: started(tmp_path, 0))
    next(process for process in shared.all if process.pid == victim).send_signal(signal.SIGKILL)
    until(lambda: len(started(tmp_path, 0)) == 2)
    (tmp_path / "go").touch()
    assert running.result().square.tolist() == [0, 1, 4, 9, 16]
    assert len(stored(tmp_path)) == 5


def test_a_unit_that_kills_its_workers_is_named(shared, tmp_path):
    shared.fill(1)  # which the test above has left
    address = shared.address

    def allow(failures, dask_scheduler):
        dask_scheduler.allowed_failures = failures

    unit = define(tmp_path, "import os\ndef unit(n):\n    os._exit(1)\n")
    with Client(address, set_as_default=False) as client:
        client.run_on_scheduler(allow, 0)
        try:
            with pytest.raises(cluster.ClusterFailed, match=r"died while computing unit\(n=7\).*more memory"):
                run(unit, grid(n=[7]), out=str(tmp_path), scheduler=address)
        finally:
            client.run_on_scheduler(allow, 3)


def test_a_run_waits_for_workers_refuses_threaded_ones_and_reports_a_lost_scheduler(tmp_path, background, monkeypatch):
    processes = Processes(tmp_path)
    try:
        call = (run, define(tmp_path, GATED), grid(n=[0]), {"folder": str(tmp_path), "gated": []})
        options = {"out": str(tmp_path), "scheduler": processes.address}

        def wait_for_workers():
            said = listen(monkeypatch)
            running = background(*call, **options)
            until(lambda: "has no workers" in said.getvalue())
            return running

        running, worker = wait_for_workers(), processes.add_worker(threads=2)
        with pytest.raises(InputError, match="Start it with --nthreads 1"):
            running.result()
        worker.kill()
        with Client(processes.address, set_as_default=False) as client:
            until(lambda: not client.nthreads())
        running = wait_for_workers()
        processes.scheduler.kill()
        with pytest.raises(cluster.ClusterFailed, match="scheduler stopped answering"):
            running.result()
    finally:
        processes.stop()


def test_a_cluster_without_privtune_is_refused(address):
    def hide():
        sys.modules["privtune.kept"], sys.modules["privtune"] = sys.modules.get("privtune"), None

    def restore():
        del sys.modules["privtune"]
        if kept := sys.modules.pop("privtune.kept"):
            sys.modules["privtune"] = kept

    with Client(address, set_as_default=False) as client:
        client.run(hide)
        try:
            with pytest.raises(InputError, match=r"not installed for tcp://127\.0\.0\.1"):
                cluster.join(address)
        finally:
            client.run(restore)


def test_a_worker_says_what_it_does_not_share_with_the_run(tmp_path):
    handle, fingerprint = DataHandle("adult", tmp_path), read(tmp_path, PLAIN).fingerprint
    [unit] = make_units(define(tmp_path, "def unit(data, workspace):\n    return {}\n"), [{"data": handle}], "test")
    (tmp_path / "unlocked").touch()
    with present(tmp_path) as mark:
        expected = Expected(library_digest(), {handle: fingerprint}, tmp_path, mark)
        expected.check(unit, "w", 1)
        for change, message in (
            ({"library": "older"}, "another version"),
            ({"mark": tmp_path / "elsewhere"}, "cannot see the results folder .* Give --out"),
            ({"mark": tmp_path / "unlocked"}, "does not share file locks"),
            ({"data": {handle: "other"}}, "other adult data"),
        ):
            with pytest.raises(InputError, match=message):
                replace(expected, **change).check(unit, "w", 1)
        shutil.rmtree(tmp_path / "adult")
        with pytest.raises(InputError, match=r"cannot see adult in .* Give --data"):
            expected.check(unit, "w", 1)


def test_an_unreachable_scheduler_fails_before_any_notebook(tmp_path, monkeypatch, privtune):  # noqa: F811
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 1)
    with socket.socket() as closed:  # bound and not listening, so that nothing else can answer there
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        status, output = privtune("run", "--scheduler", address, "--device", "cuda", "--out", tmp_path / "out")
    assert f"No Dask scheduler answered at {address}" in status
    assert output == "" and not (tmp_path / "out").exists()


def test_local_workers_take_the_gpus_in_turn(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert [workers.own_device("auto", n) for n in range(4)] == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert [workers.own_device(name, 2) for name in ("cuda", "cuda:1", "cpu")] == ["cuda:2", "cuda:1", "cpu"]
    assert current == [0, 1, 2, 0, 2]


def test_the_documented_recipe_builds_its_job_script(tmp_path, monkeypatch):
    import dask_jobqueue as jobqueue
    from distributed.cli.dask_worker import main as worker_command

    class Unsubmitted(jobqueue.SLURMCluster):
        """Stays on loopback, and submits no job."""

        def __init__(self, **options):
            local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
            super().__init__(**options, scheduler_options=local)

        def scale(self, jobs):
            pass

    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobqueue, "SLURMCluster", Unsubmitted)
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    with dask.config.set({"distributed.scheduler.allowed-failures": 3}):  # so that the recipe's value is undone
        exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "cluster.md").read_text(), re.DOTALL)[1], names := {})
    script, [command] = names["cluster"].job_script(), commands
    assert command[-2] == "--scheduler" and command[-1] in script
    words = script.partition("dask_worker")[2].split()
    options = worker_command.make_context("worker", words).params
    assert "#SBATCH --gres=gpu:1" in script and sys.executable in script
    assert (options["nthreads"], options["n_workers"] or "1", options["memory_limit"]) == (1, "1", "0")


@pytest.mark.parametrize(("error", "shown"), [(asyncio.CancelledError(), False), (OSError(), True)])
def test_a_cancelled_shutdown_is_not_logged_as_a_fault(error, shown):
    record = logging.makeLogRecord({"exc_info": (type(error), error, None)})
    assert bool(logging.getLogger("distributed.nanny").filter(record)) == shown
