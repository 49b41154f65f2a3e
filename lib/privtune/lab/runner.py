"""Run notebooks with papermill, each in a kernel of its own."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from traitlets.config import Config

from privtune.errors import InputError
from privtune.files import write_atomically
from privtune.lab.claims import read_claims
from privtune.lab.locks import notebook_turn
from privtune.lab.options import Options, notebooks_folder
from privtune.lab.summary import with_headlines

_CELL_PARAMETERS = ("profile", "data", "seed", "device")


@dataclass(frozen=True)
class Outcome:
    notebook: str
    status: str  # "ok", "skipped" or "FAILED"
    seconds: float
    message: str = ""


def select(only: str | None) -> list[Path]:
    """The notebooks that `only` lists by number or name, with commas between; all of them without it."""
    notebooks = sorted(notebooks_folder().glob("[0-9][0-9]_*.ipynb"))
    if only is None:
        return notebooks
    chosen = set()
    for word in only.replace(",", " ").split() or [only]:
        found = [path for path in notebooks if Path(word).stem.zfill(2) in (path.stem, path.stem[:2])]
        if not found:
            raise InputError(f"Unknown notebook '{word}'. Choose from: {', '.join(p.stem for p in notebooks)}.")
        chosen.update(found)
    return sorted(chosen)


def run_notebook(path: Path, options: Options, *, update: bool = False, data_optional: bool = False) -> Outcome:
    """Execute `path`, keeping the executed copy in the results folder. A failure is reported, not raised."""
    settings = asdict(options)
    parameters = {name: settings.pop(name) for name in _CELL_PARAMETERS} | {"runner": settings}
    copy = Path(options.out or ".") / "executed" / path.name
    copy.parent.mkdir(parents=True, exist_ok=True)
    started, status, message = time.perf_counter(), "ok", ""
    try:
        with notebook_turn(copy.parents[1], path.stem):
            started = time.perf_counter()
            _execute(path, copy, parameters=parameters, stdout_file=sys.stdout, stderr_file=sys.stderr)
            if update:
                store_outputs(path)
                _store_headlines(Path(options.out or "."), path.parents[1] / "README.md")
    except papermill.PapermillExecutionError as error:
        status = "skipped" if data_optional and error.ename == "MissingData" else "FAILED"
        ours = error.ename in ("ClusterFailed", "InputError", "MissingData", "VerificationFailed")
        message = error.evalue if ours else f"{error.ename}: {error.evalue} (traceback in {copy})"
    except Exception as error:  # a dead kernel or an unreadable notebook must not stop the others either
        status, message = "FAILED", f"{type(error).__name__}: {error}"
    return Outcome(path.stem, status, time.perf_counter() - started, message)


def store_outputs(path: Path) -> None:
    """Give the notebook the outputs of a rerun from the published records, which is what nbval repeats."""
    with tempfile.TemporaryDirectory() as scratch:
        with _environment(PRIVTUNE_DATA=scratch, PRIVTUNE_LOCAL=scratch, PRIVTUNE_OFFLINE="1", TQDM_DISABLE="1"):
            notebook = _execute(path, None, cwd=path.parent)
        if any(Path(scratch).glob("*/records/*/*.json")):
            raise InputError(f"{path.name} had to compute records, so its outputs were not stored. Run it again.")
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = _joined_streams(cell.outputs)
    write_atomically(path, nbformat.writes(nbformat.from_dict(notebook)) + "\n")


def _store_headlines(results: Path, readme: Path) -> None:
    write_atomically(readme, with_headlines(readme.read_text("utf-8"), read_claims(results / "claims.csv")))


def _joined_streams(outputs: list[Any]) -> list[Any]:
    """Printed text arrives in pieces that depend on timing."""
    joined: list[Any] = []
    for output in outputs:
        if joined and output.output_type == "stream" and joined[-1].get("name") == output.name:
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def _execute(path: Path, copy: Path | None, **options: Any) -> Any:
    logging.getLogger("papermill").setLevel(logging.ERROR)
    # A user's own kernel called python3, or plotting backend, must not stand in for this environment's.
    with (
        _environment(JUPYTER_PREFER_ENV_PATH="1", MPLBACKEND="module://matplotlib_inline.backend_inline"),
        tempfile.TemporaryDirectory() as sockets,
    ):
        # A private socket keeps the kernel off the network. Its path may not be much over 100 bytes long.
        private = os.name == "posix" and len(os.fsencode(sockets)) < 90
        return papermill.execute_notebook(
            path,
            copy,
            kernel_name="python3",
            progress_bar=False,
            request_save_on_cell_execute=False,
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"} if private else {}),
            extra_arguments=["--IPKernelApp.log_level=CRITICAL", "--HistoryManager.enabled=False"],
            **options,
        )


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
