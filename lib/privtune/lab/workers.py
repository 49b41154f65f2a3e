"""Compute units, in this process or on a Dask cluster, with the same results."""

import ctypes
import inspect
import logging
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from threadpoolctl import threadpool_limits

from privtune.devices import resolve_device
from privtune.errors import InputError
from privtune.lab.handles import Weights
from privtune.lab.provenance import environment
from privtune.lab.records import Record, checksum, encode
from privtune.lab.units import Unit, digest
from privtune.models.training import seeded

Outcome = tuple[Record, bytes | None]  # and the safetensors file, if the unit returned "weights"


def compute(unit: Unit, device_name: str, workspace: Path, run: str) -> Outcome:
    device = resolve_device(device_name)
    data = {handle.name: handle.load().fingerprint for handle in unit.datasets}
    wanted = inspect.signature(unit.function).parameters
    extra = {name: value for name, value in (("device", device), ("workspace", workspace)) if name in wanted}
    started = time.perf_counter()
    with one_thread(), seeded(0):
        result = unit.function(**unit.arguments, **extra)
    if not isinstance(result, dict):
        raise InputError(f"{unit.function.__name__} returned a {type(result).__name__}. A unit returns a dict.")
    weights = None
    if "weights" in result:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in result["weights"].items()}
        weights = safetensors.torch.save(tensors, metadata={"format": "1"})
        result = {**result, "weights": digest(weights)}
    used = {k: digest(v.path.read_bytes()) for k, v in unit.arguments.items() if isinstance(v, Weights) and v.path}
    provenance = {
        "seconds": round(time.perf_counter() - started, 2),
        "data": data,
        "weights": used,
        "run": run,
    }
    plain = encode(result)
    return Record(plain, environment(device) | provenance, checksum(plain)), weights


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums depend on how threads share them out, so every unit gets one, wherever it runs."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed activation to the system, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**29)


class Workers:
    """Runs units here if `count` is 1, and else on a local cluster that starts when it is first needed."""

    def __init__(self, count: int, device: str, workspace: Path, run: str) -> None:
        self.count, self._context = count, (device, workspace, run)
        self._client: Any = None

    def map(self, units: list[Unit]) -> Iterator[tuple[int, Outcome]]:
        """Each unit's position and outcome, as it finishes."""
        if self.count == 1 or len(units) == 1:
            for index, unit in enumerate(units):
                yield index, compute(unit, *self._context)
            return
        from dask.distributed import as_completed

        # Units are handed out one at a time, so that a long one never has others queued behind it.
        client, waiting = self._connect(), list(enumerate(units))
        positions: dict[Any, int] = {}
        running = as_completed(loop=client.loop)
        while waiting or positions:
            while waiting and len(positions) < self.count:
                index, unit = waiting.pop(0)
                future = client.submit(compute, unit, *self._context, pure=False)
                positions[future] = index
                running.add(future)
            future = next(running)
            yield positions.pop(future), future.result()

    def _connect(self) -> Any:
        if self._client is None:
            import dask
            from dask.distributed import Client

            # Workers compute outside their main thread, where glibc would use heaps that it keeps returning.
            variables = {"MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
            with dask.config.set({"distributed.nanny.pre-spawn-environ": variables}):
                self._client = Client(
                    n_workers=self.count,
                    threads_per_worker=1,
                    memory_limit=0,
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    silence_logs=logging.ERROR,
                    set_as_default=False,
                )
        return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None
