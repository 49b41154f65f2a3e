"""What a worker of someone's own cluster must have in common with the run. It is checked before every unit."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from privtune.errors import InputError
from privtune.lab.engine.locks import is_held, uses_workspace
from privtune.lab.engine.units import Unit, digest
from privtune.lab.handles import DataHandle


@cache
def library_digest() -> str:
    return digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))))


@dataclass(frozen=True)
class Expected:
    """The run's library, the fingerprints of its data, and a file in its results folder that it keeps locked."""

    library: str
    data: dict[DataHandle, str]
    results: Path
    mark: Path

    def check(self, unit: Unit, worker: str, threads: int) -> None:
        if problem := self._problem(unit, threads):
            raise InputError(f"The worker {worker} {problem}")

    def _problem(self, unit: Unit, threads: int) -> str:
        shared = "on a file system that every worker mounts under the same path"
        if threads != 1:
            return f"has {threads} threads, whose units would share one random state. Start it with --nthreads 1."
        if library_digest() != self.library:
            return "runs another version of privtune. Install the same one, and start the workers again."
        if not self.mark.exists():
            return f"cannot see the results folder {self.results}. Give --out a folder {shared}."
        if uses_workspace(unit) and not is_held(self.mark):
            return f"does not share file locks in {self.results}. Give --out a folder where flock spans machines."
        for handle in unit.datasets:
            if not handle.is_present():
                return f"cannot see {handle.name} in {handle.root}. Give --data a folder {shared}."
            if handle.load().fingerprint != self.data[handle]:
                return (
                    f"has other {handle.name} data than this run. Give --data a folder {shared}, and start the "
                    "workers again if its files have changed."
                )
        return ""
