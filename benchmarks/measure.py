"""What the benchmarks share: their settings, a stopwatch, and a row of the table."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from privtune.data import data_root
from privtune.errors import InputError
from privtune.lab.handles import DataHandle

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """`small` swaps in stand-in data and tiny sizes. `cpu_time` times this process, not the wall clock."""

    data: Path | None = None
    small: bool = False
    cpu_time: bool = False

    def dataset(self, name: str, **options: Any) -> DataHandle:
        return DataHandle(name, None if self.small else data_root(self.data), tuple(sorted(options.items())))

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        clock = time.process_time if self.cpu_time else time.perf_counter
        started = clock()
        result = work()
        return clock() - started, result


@dataclass(frozen=True)
class Row:
    """`met` is None where there is no target. `note` goes under the table."""

    work: str
    beside: str
    ours: float
    theirs: float | None
    target: str
    result: str
    met: bool | None
    note: str = ""


def need(*packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(f"This benchmark needs {missing[0]}. Install it with: pip install -e '.[benchmark]'")


def faster(work: str, beside: str, ours: float, theirs: float, target: float | None, note: str = "") -> Row:
    """The row of a race, from each side's seconds."""
    ratio, goal = theirs / ours, f"{target:g} times faster" if target else ""
    return Row(work, beside, ours, theirs, goal, f"{ratio:.1f} times faster", ratio >= target if target else None, note)
