"""The same units on two local workers and in one process, with one thread each."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace

from measure import Row, Settings, faster
from privtune.lab import grid
from privtune.lab.engine.experiments import Experiments
from privtune.lab.engine.options import Options
from privtune.lab.engine.units import make_units
from privtune.lab.steps.adult import pretrain


def rows(settings: Settings) -> Iterator[Row]:
    count, epochs = (4, 2) if settings.small else (12, 40)
    wall, data = replace(settings, cpu_time=False), [settings.dataset("adult")]  # the workers are other processes
    warm_up, units = (
        make_units(pretrain, grid(data=data, epochs=[length], network=range(networks)), "benchmark")
        for length, networks in ((1, 2), (epochs, count))
    )

    def run(workers: int) -> tuple[float, float, list[str]]:
        with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
            experiments = Experiments(Options(device="cpu", workers=workers, out=out))
            try:
                start_up, _ = wall.timed(lambda: experiments.records(warm_up, publish=False))
                seconds, records = wall.timed(lambda: experiments.records(units, publish=False))
            finally:
                experiments.workers.close()
        return start_up, seconds, [record.checksum for record in records]

    (_, one, serial), (start_up, two, parallel) = run(1), run(2)
    yield faster(
        f"Two workers: {count} Adult networks of {epochs} epochs, stored as records",
        "One, each with one thread",
        two,
        one,
        1.7,
        f"Workers: their results {'equal' if serial == parallel else 'DIFFER FROM'} the single process's. Starting "
        f"them and reading the data, which a notebook does once, took another {start_up:.1f} s.",
    )
