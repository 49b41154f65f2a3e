"""File locks that let several runs share one results folder. The system frees those of a killed process."""

import inspect
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from privtune.lab.engine.units import Unit

_LOCKS = ".locks"


def lock(folder: Path, name: str) -> FileLock:
    (folder / _LOCKS).mkdir(parents=True, exist_ok=True)
    return FileLock(folder / _LOCKS / f"{name}.lock")


def is_held(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def notebook_turn(results: Path, notebook: str) -> Iterator[None]:
    """One run of a notebook at a time, so that its figures, tables, claims and executed copy belong together."""
    turn = lock(results, notebook)
    if is_held(Path(turn.lock_file)):
        print(f"Waiting for another run of {notebook} in {results} to finish.", file=sys.stderr, flush=True)
    with turn:
        yield


@contextmanager
def present(folder: Path) -> Iterator[Path]:
    """Mark `folder` as in use during the block, with a locked file whose path is given."""
    mark = lock(folder, f"user-{uuid.uuid4().hex}")
    with lock(folder, "entry"):
        mark.acquire()
    try:
        yield Path(mark.lock_file)
    finally:
        mark.release()
        Path(mark.lock_file).unlink(missing_ok=True)


def uses_workspace(unit: Unit) -> bool:
    return "workspace" in inspect.signature(unit.function).parameters


def empty_once(workspace: Path, run: str) -> None:
    """Empty `workspace` as soon as no unit is using it, unless `run` has done so before."""
    done, told = workspace / _LOCKS / f"emptied-by-{run}", False
    while not done.exists():
        with lock(workspace, "entry"):
            if not any(map(is_held, (workspace / _LOCKS).glob("user-*"))):
                for path in workspace.iterdir():
                    if path.name != _LOCKS:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                done.touch()
                return
        if not told:
            print("--fresh is waiting to discard checkpoints that another run is using.", file=sys.stderr, flush=True)
            told = True
        time.sleep(1)
