"""Ten times the support rows, queries or audited rows: the time, and the peak memory beside its cap.

Each size runs in a process of its own, so that the peak is its alone.
"""

import inspect
import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import psutil
from torch import Tensor

import last_layer
import privtune as pt
import sweep
from measure import Row, Settings
from privtune.lab.engine.workers import one_thread
from privtune.models import seeded

MIB = 2**20
DEFAULT_CAP = inspect.signature(pt.DataHolder).parameters["memory"].default
SMALL_CAP = 128 * MIB  # one that the larger set of images overflows
Work = Callable[[], Any]


def adult(keys: pt.KeyParameters, x: Tensor, y: Tensor, copies: int, queries: int) -> Work:
    return partial(last_layer.tuned, keys, x.repeat(copies, 1), y.repeat(copies), queries)


def images(count: int, batch: int) -> Work:
    keys, x, y = sweep.problem(4, count)
    queries = sum(pt.LCPS(keys).units)
    return lambda: pt.tune(pt.LCPS(keys), pt.DataHolder(keys, x, y, batch_stats=batch, memory=SMALL_CAP), queries)


def embeddings(count: int, width: int) -> Work:
    """Generated, with seven private classes that leak a little."""
    rng = np.random.default_rng(0)
    private, x = rng.integers(7, size=count), rng.standard_normal((count, width), np.float32)
    for label, shift in enumerate(0.1 * rng.normal(size=(7, width))):
        x[private == label] += shift
    return partial(pt.audit, x, private)


def _measure(settings: Settings, prepare: Callable[[], Work], repeats: int) -> tuple[float, int]:
    with one_thread(), seeded(0):
        work, before = prepare(), psutil.Process().memory_info().rss
        seconds = statistics.median(settings.timed(work)[0] for _ in range(repeats))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak - before


def apart(settings: Settings, prepare: Callable[[], Work], repeats: int = 1) -> tuple[float, int]:
    """The work's seconds, and by how many bytes its process grew at most, beyond the data and the model."""
    context = multiprocessing.get_context("forkserver")
    # What would otherwise be imported while the first call is being timed.
    context.set_forkserver_preload(["privtune.lab.engine.workers", "sklearn.ensemble", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, settings, prepare, repeats).result()


def tenfold(work: str, usual: tuple[float, int], large: tuple[float, int], cap: int | None) -> Row:
    ratio, peak = large[0] / usual[0], large[1]
    return Row(
        work,
        "The usual size",
        large[0],
        usual[0],
        "At most 12 times the time" + (f"; within {cap / MIB:,.0f} MiB" if cap else ""),
        f"{ratio:.1f} times the time; {peak / MIB:,.0f} MiB, from {usual[1] / MIB:,.0f}",
        ratio <= 12 and (cap is None or peak <= cap),
        "Memory: the most that the process grew beyond its data and model. The audit has no cap.",
    )


@cache
def usual_audit(settings: Settings) -> tuple[int, int, tuple[float, int]]:
    count, width = (200, 8) if settings.small else (10_000, 512)
    return count, width, apart(settings, partial(embeddings, count, width))


def audit_rows(settings: Settings) -> Iterator[Row]:
    count, width, (seconds, peak) = usual_audit(settings)
    work = f"An audit of {count:,} embeddings of {width} values"
    yield Row(work, "", seconds, None, "", f"{peak / MIB:,.0f} MiB", None)


def rows(settings: Settings) -> Iterator[Row]:
    queries, repeats, batch = (100, 1, 2) if settings.small else (1000, 5, 50)
    keys, x, y = last_layer.problem(settings)
    usual, more_rows, more_queries = (
        apart(settings, partial(adult, keys, x, y, *size), repeats)
        for size in ((1, queries), (10, queries), (1, 10 * queries))
    )
    yield tenfold(f"Ten times the support rows: {10 * len(x):,} of Adult", usual, more_rows, DEFAULT_CAP)
    yield tenfold(f"Ten times the queries: {10 * queries:,} on Adult", usual, more_queries, DEFAULT_CAP)
    sweeps = (apart(settings, partial(images, count, batch)) for count in (batch, 10 * batch))
    yield tenfold(f"Ten times the support rows: a narrow LCPS sweep on {10 * batch} images", *sweeps, SMALL_CAP)
    count, width, usual = usual_audit(settings)
    large = apart(settings, partial(embeddings, 10 * count, width))
    yield tenfold(f"Ten times the audited rows: {10 * count:,} of {width} values", usual, large, None)
