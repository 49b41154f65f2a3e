"""The settings of a run, and the folders that it reads and writes."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from privtune.devices import resolve_device
from privtune.errors import InputError

PROFILES = ("quick", "laptop", "paper")
_PACKAGE = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Options:
    """What a notebook is told by its reader or by `privtune run`."""

    profile: str = "laptop"
    data: str | None = None
    seed: int = 0
    device: str = "auto"
    workers: int = 1
    out: str | None = None  # the results folder; only the runner sets it
    fresh: bool = False
    verify: bool = False
    adopt: bool = False
    run: str = ""  # names one call of the runner, so that --fresh computes a shared unit once
    scheduler: str | None = None  # the address of a Dask cluster that computes the units
    estimate: str | None = None  # the scratch folder of --estimate, which then takes all that is written
    notebook: str = ""  # the name of the file that is being run; only the runner sets it
    running: str | None = None  # a file that names the unit in hand, for the runner to read if the kernel dies

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise InputError(f"Unknown profile '{self.profile}'. Choose from: {', '.join(PROFILES)}.")
        if self.workers < 1:
            raise InputError(f"--workers must be 1 or more, not {self.workers}.")
        if self.seed < 0:
            raise InputError(f"--seed must be 0 or more, not {self.seed}.")
        if self.adopt and not self.verify:
            raise InputError("--adopt keeps only records that still match, so it needs --verify.")
        if self.fresh and self.verify:
            raise InputError("--fresh replaces the records that --verify would check. Use one of them.")
        if self.scheduler is None:
            resolve_device(self.device)
        elif not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give it as tcp://HOST:PORT, or leave it out to compute here.")
        elif self.workers != 1:
            raise InputError("--scheduler uses all of its cluster's workers. Leave out --workers.")
        elif self.device not in ("auto", "cpu", "cuda"):  # this machine need not have the workers' GPUs
            raise InputError(
                f"With --scheduler, each worker takes its own device. Use auto, cpu or cuda, not '{self.device}'."
            )

    def folders(self) -> tuple[list[Path], Path]:
        """Where records are looked for, in order, and where new ones go.

        Without the runner, new ones go to a folder that git ignores, and the published ones stay as they are.
        """
        if self.estimate:
            known = [*replace(self, estimate=None).folders()[0], results_folder("laptop")]
            return [Path(self.estimate), *dict.fromkeys(known)], Path(self.estimate)
        if self.out:
            out = Path(self.out).expanduser().absolute()
            return [out], out
        local = Path(os.environ.get("PRIVTUNE_LOCAL") or results_folder("local")).expanduser().absolute() / self.profile
        return [results_folder(self.profile), local], local


def checkout() -> Path | None:
    """The clone that this package runs from, else the one that the current folder is in."""
    for folder in (_PACKAGE.parents[1], Path.cwd(), *Path.cwd().parents):
        if (folder / "lib" / "privtune").is_dir() and (folder / "notebooks").is_dir():
            return folder
    return None


def notebooks_folder() -> Path:
    return (checkout() or _PACKAGE) / "notebooks"


def results_folder(profile: str) -> Path:
    return (checkout() or Path.cwd()) / "results" / profile
