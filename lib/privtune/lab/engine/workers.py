"""Compute units, in this process or on a Dask cluster, with the same results."""

import ctypes
import inspect
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from threadpoolctl import threadpool_limits

from privtune.devices import resolve_device
from privtune.errors import InputError
from privtune.lab.engine.locks import present, uses_workspace
from privtune.lab.engine.options import Options
from privtune.lab.engine.provenance import environment
from privtune.lab.engine.records import Record, checksum, encode
from privtune.lab.engine.remote import Expected, library_digest
from privtune.lab.engine.units import Unit, digest
from privtune.lab.handles import Weights
from privtune.models.training import seeded

Outcome = tuple[Record, bytes | None]  # and the safetensors file, if the unit returned "weights"


def compute(unit: Unit, device_name: str, workspace: Path, run: str) -> Outcome:
    device = resolve_device(device_name)
    data = {handle.name: handle.load().fingerprint for handle in unit.datasets}
    wanted = inspect.signature(unit.function).parameters
    extra = {name: value for name, value in (("device", device), ("workspace", workspace)) if name in wanted}
    started = time.perf_counter()
    with present(workspace) if uses_workspace(unit) else nullcontext(), one_thread(), seeded(0):
        result = unit.function(**unit.arguments, **extra)
    if not isinstance(result, dict):
        raise InputError(f"{unit.function.__name__} returned a {type(result).__name__}. A unit returns a dict.")
    weights = None
    if "weights" in result:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in result["weights"].items()}
        weights = safetensors.torch.save(tensors, metadata={"format": "1"})
        result = {**result, "weights": digest(weights)}
    used = {k: digest(v.path.read_bytes()) for k, v in unit.arguments.items() if isinstance(v, Weights) and v.path}
    provenance = {"seconds": round(time.perf_counter() - started, 2), "data": data, "weights": used, "run": run}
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
    """Runs units on the options' scheduler, else on a local cluster that starts when first needed, else here."""

    def __init__(self, options: Options, workspace: Path) -> None:
        self._options, self._workspace = options, workspace
        self._client: Any = None

    def map(self, units: list[Unit]) -> Iterator[tuple[int, Outcome]]:
        """Each unit's position and outcome, as it finishes."""
        options = self._options
        if not units or (options.scheduler is None and 1 in (options.workers, len(units))):
            for index, unit in enumerate(units):
                self._note(str(unit))
                yield index, compute(unit, options.device, self._workspace, options.run)
            self._note("")
            return
        from privtune.lab.engine import cluster

        if self._client is None:
            self._client = cluster.join(options.scheduler) if options.scheduler else cluster.start(options.workers)
        try:
            with self._expected(units) as expected:
                task = partial(_on_worker, options=options, workspace=self._workspace, expected=expected)
                yield from cluster.spread(self._client, task, units)
        except BaseException:  # an interrupt too: Dask stops a running task only by ending its worker
            self.close()
            raise

    def _note(self, text: str) -> None:
        if self._options.running:
            Path(self._options.running).write_text(text, "utf-8")

    @contextmanager
    def _expected(self, units: list[Unit]) -> Iterator[Expected | None]:
        if self._options.scheduler is None:
            yield None
            return
        results, handles = self._options.folders()[1], {handle for unit in units for handle in unit.datasets}
        with present(results) as mark:
            yield Expected(library_digest(), {handle: handle.load().fingerprint for handle in handles}, results, mark)

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None


def _on_worker(unit: Unit, options: Options, workspace: Path, expected: Expected | None) -> Outcome:
    from dask.distributed import get_worker

    worker = get_worker()
    if expected:
        expected.check(unit, worker.address, worker.state.nthreads)
    # A local cluster numbers its workers from 0, and a restarted one keeps its number.
    device = options.device if expected else own_device(options.device, int(str(worker.name)))
    return compute(unit, device, workspace, options.run)


def own_device(name: str, worker: int) -> str:
    """The device of a local worker. They take the GPUs in turn, unless `name` is that of one."""
    if name not in ("auto", "cuda") or not torch.cuda.is_available():
        return name
    index = worker % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return f"cuda:{index}"
