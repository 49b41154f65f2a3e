"""Dask: start a local cluster or join one that exists, and hand out tasks."""

import asyncio
import logging
import queue
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from importlib.util import find_spec
from typing import Any

import dask
from dask.distributed import Client, KilledWorker

from privtune.errors import InputError, PrivtuneError

_CONNECT_SECONDS = 10
_LOOK_SECONDS = 2  # between looks for workers that have joined


class ClusterFailed(PrivtuneError):
    """The scheduler went away, or a unit's workers keep dying."""


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Stopping a run may cancel a worker's own shutdown, which Dask logs with a traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


logging.getLogger("distributed.nanny").addFilter(_is_a_fault)


def start(workers: int) -> Client:
    # Workers compute outside their main thread, where glibc would use heaps that it keeps returning.
    variables = {"MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    with dask.config.set({"distributed.nanny.pre-spawn-environ": variables}):
        return Client(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.ERROR,
            set_as_default=False,
        )


def join(address: str) -> Client:
    """A client of the scheduler at `address`, once it is seen that the cluster has privtune."""
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use the scheduler '{address}' ({error}). Give it as tcp://HOST:PORT.") from None
    except OSError:
        raise InputError(
            f"No Dask scheduler answered at {address} within {_CONNECT_SECONDS} s. Check that it is running and "
            "that this machine can reach it, or leave out --scheduler to compute here."
        ) from None

    def has_privtune() -> bool:  # a nested function travels as code, so the other side need not import it
        return find_spec("privtune") is not None

    found = client.run(has_privtune, on_error="ignore")  # a worker may be just leaving
    found["the scheduler"] = client.run_on_scheduler(has_privtune)
    if lacking := [name for name, has in found.items() if not has]:
        client.close()
        raise InputError(f"privtune is not installed for {', '.join(lacking)}. Start the cluster in its environment.")
    return client


def spread(client: Client, task: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """Each item's position and the task's result for it, as it finishes.

    A worker gets one item at a time, so that a long one never has others queued behind it. After a failure no
    more are begun, and it is raised once those that are running have given their results.
    """
    waiting, failures, idle = list(enumerate(items)), list[BaseException](), False
    running: dict[Any, int] = {}
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    while running or (waiting and not failures):
        workers = _count_workers(client)
        if not workers and not idle:
            print("The scheduler has no workers. Waiting for one to join.", file=sys.stderr, flush=True)
        idle = not workers
        while waiting and not failures and len(running) < max(workers, 1):
            index, item = waiting.pop(0)
            future = client.submit(task, item, pure=False)
            running[future] = index
            future.add_done_callback(finished.put)
        try:
            future = finished.get(timeout=_LOOK_SECONDS)
        except queue.Empty:
            continue
        index = running.pop(future)
        try:
            result = future.result()
        except Exception as error:
            failures.append(_explained(error, items[index]))
            if running:
                print(f"{items[index]} failed. Finishing the {len(running)} beside it first.", file=sys.stderr)
        else:
            yield index, result
    if failures:
        raise failures[0]


def _count_workers(client: Client) -> int:
    try:
        if client.status == "running":
            return len(client.nthreads())
    except (OSError, CancelledError):
        pass
    raise _lost()


def _explained(error: Exception, item: Any) -> Exception:
    if isinstance(error, KilledWorker):
        return ClusterFailed(
            f"{error.allowed_failures + 1} workers died while computing {item}. Give each more memory or time, or "
            "use fewer on a machine, and run again: finished units are stored."
        )
    return _lost() if isinstance(error, CancelledError) else error


def _lost() -> ClusterFailed:
    return ClusterFailed("The scheduler stopped answering. Start it and run again: finished units are stored.")
