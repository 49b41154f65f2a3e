"""Run notebooks with papermill, each in a kernel of its own."""

import io
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from privtune.errors import InputError
from privtune.files import write_atomically
from privtune.lab.claims import read_claims
from privtune.lab.engine.locks import notebook_turn
from privtune.lab.engine.options import Options, notebooks_folder
from privtune.lab.slider import WIDGET
from privtune.lab.summary import with_headlines

_CELL_PARAMETERS = ("profile", "data", "seed", "device")
_OURS = ("ClusterFailed", "InputError", "MissingData", "NoRecord", "VerificationFailed")  # they need no traceback


@dataclass(frozen=True)
class Outcome:
    notebook: str
    status: str  # "ok", "skipped" or "FAILED"
    seconds: float
    message: str = ""


def select(only: str | None) -> list[Path]:
    """The notebooks that `only` lists by number or name, with commas between; all of them without it.

    They are in order of name, but for those whose metadata asks to come last.
    """
    notebooks = sorted(notebooks_folder().glob("[0-9][0-9]_*.ipynb"))
    chosen = set(notebooks if only is None else [])
    choices = f"Choose from: {', '.join(path.stem for path in notebooks)}."
    if only is not None and not only.strip(", \t"):
        raise InputError(f"--only is empty. Leave it out to run every notebook. {choices}")
    for word in (only or "").replace(",", " ").split():
        name = word.zfill(2) if word.isdigit() else Path(word).stem
        if not (found := [path for path in notebooks if name in (path.stem, path.stem[:2])]):
            raise InputError(f"Unknown notebook '{word}'. {choices}")
        chosen.update(found)
    return sorted(chosen, key=lambda path: (bool(_read(path).metadata.get("privtune", {}).get("last")), path))


def has_outputs(path: Path) -> bool:
    """Whether the notebook is published: it gets its outputs only once its `laptop` records are complete."""
    return any(cell.get("outputs") for cell in _read(path).cells)


def _read(path: Path) -> Any:
    try:
        return nbformat.reader.reads(path.read_text("utf-8"))
    except (ValueError, nbformat.ValidationError):  # reported when its turn comes, so that the others still run
        return nbformat.v4.new_notebook()


def run_all(notebooks: list[Path], options: Options, *, update: bool, data_optional: bool) -> list[Outcome]:
    """Run the notebooks in order. To verify them, run two at a time, since a sample is often one long unit."""
    whole_laptop = options.profile == "laptop" and notebooks == select(None)
    run = partial(run_notebook, options=options, update=update, data_optional=data_optional, among_all=whole_laptop)
    one_core_each = options.workers == 1 and not options.scheduler
    only_checks = options.verify and not options.adopt and not update
    if not (only_checks and one_core_each and len(notebooks) > 1 and (os.cpu_count() or 1) > 1):
        return [run(path) for path in notebooks]

    print("Verifying two notebooks at a time. Each reports when it is done.", flush=True)
    outcomes = {}
    with multiprocessing.get_context("spawn").Pool(2, _leave_interrupts_to_the_parent) as pool:
        for outcome, printed in pool.imap_unordered(partial(_captured, run), notebooks):
            print(printed, end="", flush=True)
            outcomes[outcome.notebook] = outcome
    return [outcomes[path.stem] for path in notebooks]


def _leave_interrupts_to_the_parent() -> None:
    logging.getLogger("asyncio").disabled = True
    signal.signal(signal.SIGINT, lambda *_: None)


def _captured(run: Callable[[Path], Outcome], path: Path) -> tuple[Outcome, str]:
    """The outcome and what it printed. The pool's SIGTERM unwinds this, which shuts the kernel down."""
    printed = io.StringIO()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with redirect_stdout(printed), redirect_stderr(printed), environment(TQDM_DISABLE="1"):
            return run(path), printed.getvalue()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # to unwind a process that is already exiting prints a traceback


def run_notebook(
    path: Path, options: Options, *, update: bool = False, data_optional: bool = False, among_all: bool = False
) -> Outcome:
    """Execute `path`, keeping the executed copy in the results folder. A failure is reported, not raised.

    It is skipped if it lacks data that is optional or, `among_all`, if it lacks data or records and is unpublished.
    """
    print(f"== {path.stem} ({options.profile})", flush=True)
    results = options.folders()[1]
    copy, running = results / "executed" / path.name, results / "executed" / f".{uuid.uuid4().hex}.running"
    copy.parent.mkdir(parents=True, exist_ok=True)
    running.touch()
    settings = asdict(replace(options, notebook=path.stem, running=str(running)))
    parameters = {name: settings.pop(name) for name in _CELL_PARAMETERS} | {"runner": settings}
    started, status, message = time.perf_counter(), "FAILED", ""
    try:
        with notebook_turn(results, path.stem):
            started = time.perf_counter()
            _execute(path, copy, parameters=parameters, stdout_file=sys.stdout, stderr_file=sys.stderr)
            if update:
                store_outputs(path)
                _store_headlines(results, path.parents[1] / "README.md")
        status = "ok"
    except papermill.PapermillExecutionError as error:
        message = error.evalue if error.ename in _OURS else f"{error.ename}: {error.evalue} (traceback in {copy})"
        if among_all and error.ename in ("MissingData", "NoRecord") and not has_outputs(path):
            status, message = "skipped", f"Its long runs are not complete. {message}"
        elif data_optional and error.ename == "MissingData":
            status = "skipped"
    except DeadKernelError:
        unit = running.read_text("utf-8") or "a cell of the notebook, outside any unit"
        message = f"The kernel died while computing {unit}. It crashed or ran out of memory. Finished units are stored."
    except Exception as error:  # an unreadable notebook must not stop the others either
        message = f"{type(error).__name__}: {error}"
    finally:
        running.unlink(missing_ok=True)
    return Outcome(path.stem, status, time.perf_counter() - started, message)


def store_outputs(path: Path) -> None:
    """Give the notebook the outputs of a rerun from the published records, which is what nbval repeats."""
    with tempfile.TemporaryDirectory() as scratch:
        with environment(PRIVTUNE_DATA=scratch, PRIVTUNE_LOCAL=scratch, PRIVTUNE_OFFLINE="1", TQDM_DISABLE="1"):
            notebook = _execute(path, None, cwd=path.parent)
        if any(Path(scratch).glob("*/records/*/*.json")):
            raise InputError(f"{path.name} had to compute records, so its outputs were not stored. Run it again.")
    kept = {name: notebook.metadata[name] for name in ("kernelspec", "privtune") if name in notebook.metadata}
    notebook.metadata = kept | {"language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = _joined_streams(cell.outputs)
            for output in cell.outputs:  # a widget dies with its kernel, and would hide its still picture
                output.get("data", {}).pop(WIDGET, None)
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
        environment(JUPYTER_PREFER_ENV_PATH="1", MPLBACKEND="module://matplotlib_inline.backend_inline"),
        tempfile.TemporaryDirectory() as sockets,
    ):
        # A private socket keeps the kernel off the network. Its path may not be much over 100 bytes long.
        private = os.name == "posix" and len(os.fsencode(sockets)) < 90
        return papermill.execute_notebook(
            _literal(path),
            copy and _literal(copy),
            kernel_name="python3",
            progress_bar=False,
            request_save_on_cell_execute=False,
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"} if private else {}),
            extra_arguments=["--IPKernelApp.log_level=CRITICAL", "--HistoryManager.enabled=False"],
            **options,
        )


def _literal(path: Path) -> str:
    """papermill reads braces in a path as a template."""
    return str(path).replace("{", "{{").replace("}", "}}")


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
