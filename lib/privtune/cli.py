"""The `privtune` command."""

import json
import logging
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from privtune import data as datasets
from privtune.audit_command import audit_file
from privtune.errors import InputError, PrivtuneError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, help=__doc__)


def _folder(text: str) -> Path:
    """An unset shell variable gives an empty path, which would mean the current folder."""
    if not str(text).strip():
        raise typer.BadParameter("it is empty. Write . for the current folder.")
    return Path(text)


DataFolder = Annotated[
    Path | None,
    typer.Option(
        "--data",
        parser=_folder,
        metavar="DIR",
        help="A subfolder for each data set. Default: PRIVTUNE_DATA, else your cache folder.",
    ),
]


@app.command()
def run(
    profile: Annotated[str, typer.Option(help="quick, laptop or paper.")] = "quick",
    data: DataFolder = None,
    only: Annotated[str | None, typer.Option(help="Notebooks by number or name, such as 02,03.")] = None,
    out: Annotated[
        Path | None, typer.Option(parser=_folder, metavar="DIR", help="The results folder. Default: results/PROFILE.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Compute every unit again, and replace its record.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check the records by recomputing a sample.")] = False,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="With --verify: keep a refactored function's records.")
    ] = False,
    seed: Annotated[int, typer.Option(help="Another set of seeds; with --verify, that set's records.")] = 0,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    workers: Annotated[int, typer.Option(help="Processes that compute units, with one thread each.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Compute units on this Dask cluster, such as tcp://HOST:8786.")
    ] = None,
    update_notebooks: Annotated[
        bool, typer.Option("--update-notebooks", help="Store a rerun from the records in notebooks/.")
    ] = False,
    estimate: Annotated[
        bool,
        typer.Option("--estimate", help="Rehearse the notebooks in a scratch folder, and print what each would take."),
    ] = False,
) -> None:
    """Run the notebooks, reusing the records of finished units."""
    from privtune.lab.engine import runner
    from privtune.lab.engine.options import Options, checkout, results_folder

    folder = out.expanduser().resolve() if out else results_folder(profile)
    root = str(datasets.data_root(data)) if data else None
    run_id = uuid.uuid4().hex[:8]
    options = Options(profile, root, seed, device, workers, str(folder), fresh, verify, adopt, run_id, scheduler)
    if update_notebooks and (not checkout() or folder != results_folder("laptop") or profile != "laptop" or seed):
        raise InputError("--update-notebooks needs a clone and --profile laptop, without --out or --seed.")
    notebooks = runner.select(only)
    if estimate:
        from privtune.lab.engine.estimate import report

        for line in report(notebooks, options):
            print(line, flush=True)
        return
    if scheduler:
        from privtune.lab.engine import cluster

        cluster.join(scheduler).close()  # so that a wrong address fails once, not in every notebook
    with _stoppable():
        outcomes = runner.run_all(notebooks, options, update=update_notebooks, data_optional=verify and not only)
    print(f"\nSummary (results in {folder})")
    for each in outcomes:
        print(f"  {each.status:<8}{each.notebook:<26}{each.seconds:6.0f} s")
        for line in each.message.splitlines():
            print(f"          {line}")
    if any(each.status == "FAILED" for each in outcomes):
        raise typer.Exit(1)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Make SIGTERM unwind as Ctrl-C does, which shuts down the kernel and its workers, and say how to resume."""

    def stop(number: int, frame: object) -> None:
        logging.getLogger("asyncio").disabled = True  # it would report the abandoned cell with a traceback
        raise KeyboardInterrupt(number)

    # A job that a shell starts in the background is meant to ignore Ctrl-C.
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    except KeyboardInterrupt as interrupt:
        print("\nStopped. Finished units are stored: run again, without --fresh, to resume.", file=sys.stderr)
        raise typer.Exit(128 + (interrupt.args or [signal.SIGINT])[0]) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@app.command("data")
def describe_data(
    name: Annotated[str, typer.Argument(help=", ".join(datasets.NAMES))],
    data: DataFolder = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Find or download a data set, and print its rows, class counts and fingerprint."""
    summary = {"name": name, **datasets.load(name, data).summary()}
    if as_json:
        print(json.dumps(summary))
        return
    for key, value in summary.items():
        print(f"{key}: {', '.join(f'{k} {v}' for k, v in value.items()) if isinstance(value, dict) else value}")


app.command("audit")(audit_file)


def main() -> None:
    try:
        app()
    except PrivtuneError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: cannot use {error.filename or 'a file'}: {error.strerror}. Check the path and its permissions."
        )
