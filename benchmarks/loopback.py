"""Measure what the service adds to a batch on loopback, with the holder in another process and its ledger on disk."""

import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
import typer
from torch import nn

import privtune as pt
from privtune.lab.engine.provenance import processor
from privtune.models import seeded

TOKEN = "for this benchmark only"
TARGET = 5e-3


def problem(epsilon: float | None, queries: int) -> tuple[pt.KeyParameters, pt.DataHolder]:
    """A last layer of 1,290 values, on 2,000 rows."""
    torch.set_num_threads(1)
    with seeded(0):
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        x, y = torch.randn(2000, 64), torch.randint(10, (2000,))
    keys = pt.KeyParameters(model, "last")
    return keys, pt.DataHolder(keys, x, y, budget=queries, epsilon=epsilon)


def hold(pipe: Connection, ledger: Path, epsilon: float | None, queries: int) -> None:
    holder = problem(epsilon, queries)[1]
    holder.save(ledger)
    with pt.serve(holder, ledger=ledger, token=TOKEN) as server:
        pipe.send(server.url)
        pipe.recv()


def measure(epsilon: float | None, batches: int, folder: Path) -> str:
    """The same batches go to a local and a remote holder in turns, so a busy machine slows both alike."""
    keys, local = problem(epsilon, queries := 20 * (batches + 1))
    context, search = multiprocessing.get_context("spawn"), pt.PPS(keys, batch_size=20)
    pipe, other_end = context.Pipe()
    process = context.Process(target=hold, args=(other_end, folder / f"{epsilon}.json", epsilon, queries), daemon=True)
    process.start()
    other_end.close()
    wall, cpu = {"local": [], "remote": []}, {"local": 0.0, "remote": 0.0}
    with pt.RemoteHolder(pipe.recv(), keys, token=TOKEN) as remote:
        local(search.ask()), search.tell(remote(search.ask()))  # the first call fills the cache
        server = psutil.Process(process.pid)
        cpu["remote"] -= sum(server.cpu_times()[:2])
        for _ in range(batches):
            candidates = search.ask()
            for name, holder in (("local", local), ("remote", remote)):
                started, used = time.perf_counter(), time.process_time()
                scores = holder(candidates)
                wall[name].append(time.perf_counter() - started)
                cpu[name] += time.process_time() - used
            search.tell(scores)
        cpu["remote"] += sum(server.cpu_times()[:2])
    pipe.send("stop")
    process.join()
    alone, served = (statistics.median(each) for each in wall.values())
    added = [served - alone, (cpu["remote"] - cpu["local"]) / batches]
    times = " | ".join(f"{1000 * seconds:.1f} ms" for seconds in (alone, *added))
    return f"| {epsilon or 'None'} | {times} | {'yes' if added[0] < TARGET else 'no'} |"


def main(batches: int = 200) -> None:
    print(f"{processor()}, load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores, {batches} batches of 20.\n")
    print("| Epsilon | Local, median | Added, median | Added CPU time of both sides, mean | Under 5 ms |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=".") as folder:  # the system's own may be in memory
        for epsilon in (None, 1.0):
            print(measure(epsilon, batches, Path(folder)), flush=True)


if __name__ == "__main__":
    typer.run(main)
