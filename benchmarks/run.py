"""Measure privtune beside other ways to do the same work, and print a Markdown table."""

import sys
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer

import face_search
import last_layer
import scaling
import sweep
import transformer
import two_workers
from measure import Row, Settings
from privtune.errors import InputError, PrivtuneError
from privtune.lab.engine.provenance import processor
from privtune.lab.engine.workers import one_thread
from privtune.lab.tables import markdown
from privtune.models import seeded

BENCHMARKS = {
    "adult": last_layer.rows,
    "sweep": sweep.rows,
    "whole": sweep.whole_pass_rows,
    "distilbert": transformer.rows,
    "fairface": face_search.rows,
    "workers": two_workers.rows,
    "scaling": scaling.rows,
    "audit": scaling.audit_rows,
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(BENCHMARKS)}. Default: all.")] = None,
    data: Annotated[
        Path | None, typer.Option(help="The data folder, with Adult, FairFace and the Amazon reviews.")
    ] = None,
    small: Annotated[bool, typer.Option("--small", help="Only try the code, on tiny stand-in data.")] = False,
    cpu_time: Annotated[bool, typer.Option("--cpu-time", help="Time the processor, for a busy machine.")] = False,
) -> None:
    if unknown := [name for name in names or [] if name not in BENCHMARKS]:
        raise InputError(f"Unknown benchmark '{unknown[0]}'. Choose from: {', '.join(BENCHMARKS)}.")
    settings, rows, failures = Settings(data, small, cpu_time), [], []
    for name in names or BENCHMARKS:
        print(f"== {name}", file=sys.stderr, flush=True)
        try:
            with one_thread(), seeded(0):
                rows += BENCHMARKS[name](settings)
        except PrivtuneError as error:  # missing data must not cost the other rows
            failures.append(f"{name} was not measured. {error}")
    if rows:
        print(report(rows, settings))
    if failures:
        raise InputError("\n".join(failures))


def report(rows: list[Row], settings: Settings) -> str:
    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.3g} s"

    verdicts = {None: ""} | ({True: "", False: ""} if settings.small else {True: "yes", False: "no"})
    table = pd.DataFrame(
        [(r.work, r.beside, seconds(r.ours), seconds(r.theirs), r.target, r.result, verdicts[r.met]) for r in rows],
        columns=["Work", "Beside", "Its time", "The other's", "Target", "Result", "Met"],
    )
    method = f"{processor()}, one thread, torch {torch.__version__}, {'CPU' if settings.cpu_time else 'wall'} time."
    if settings.small:
        method += " Tiny sizes on stand-in data, which say nothing about speed."
    notes = "\n".join(f"- {note}" for note in dict.fromkeys(row.note for row in rows) if note)
    return "\n\n".join(part for part in (method, markdown(table), notes) if part)


if __name__ == "__main__":
    try:
        app()
    except PrivtuneError as error:
        sys.exit(f"Error: {error}")
