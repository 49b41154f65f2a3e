"""`privtune audit`: the leakage of the embeddings in someone's own file."""

import io
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from privtune.checks import whole
from privtune.data.files.embeddings import MAX_MEGABYTES, explained, listed, read_embeddings
from privtune.data.files.numbers import MISSING
from privtune.errors import InputError
from privtune.files import write_atomically
from privtune.leakage.audit_inputs import MIB
from privtune.leakage.auditing import MEMORY, Report, Reports, audit

_PICTURES = (".png", ".pdf", ".svg")
_FIELDS = (
    *("risk", "interval", "floor", "rows", "adversary", "verdict"),
    *("outcome", "bound", "detectable", "exposed", "audited", "notes"),
)


def audit_file(
    file: Annotated[
        Path, typer.Argument(help="The embeddings: CSV, TSV, JSON Lines, Parquet, NPY, NPZ or safetensors.")
    ],
    private: Annotated[list[str], typer.Option(help="The column that should stay hidden, or several: race,age.")],
    main: Annotated[str | None, typer.Option(help="The column of the main task's labels, for the floor.")] = None,
    subjects: Annotated[str | None, typer.Option(help="The column of ids, if one person has several rows.")] = None,
    columns: Annotated[
        str | None, typer.Option(help="The embedding's columns, such as 'emb_*,norm'. Default: the likely ones.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the verdict in this PNG, PDF or SVG file.")] = None,
    seed: Annotated[int, typer.Option(help="Another split of the rows, and other adversaries.")] = 0,
    max_mb: Annotated[int, typer.Option(help="The most megabytes to read, on disk or unpacked.")] = MAX_MEGABYTES,
    labels: Annotated[Path | None, typer.Option(help="A second file, with the labels in the same order.")] = None,
    key: Annotated[str | None, typer.Option(help="With --labels: match the rows by this column of both.")] = None,
    missing: Annotated[
        str | None,
        typer.Option(help="The marks of a missing value, such as '?,-9', or '' for none. Default: NA and the like."),
    ] = None,
    memory: Annotated[int, typer.Option(help="The MiB that the audit may use. Past it, rows are sampled.")] = MEMORY
    // MIB,
) -> None:
    """Measure how much the embeddings in FILE reveal of private attributes."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot needs a file name that ends in {', '.join(_PICTURES)}, not '{plot}'.")
    cap = whole("--memory", memory) * MIB
    table = read_embeddings(
        file,
        private,
        main,
        subjects,
        columns=[pattern.strip() for pattern in (columns or "").split(",") if pattern.strip()],
        megabytes=max_mb,
        labels=labels,
        key=key,
        missing=MISSING if missing is None else missing.split(","),
    )
    found = audit(table.x, table.attributes, table.main, subjects=table.subjects, seed=seed, memory=cap)
    reports = Reports({name: replace(report, main=main) for name, report in found.items()})
    only = next(iter(reports.values())) if len(reports) == 1 else None
    if as_json:
        measured = _plain(only) if only else {"attributes": {name: _plain(each) for name, each in reports.items()}}
        print(json.dumps(measured | {"columns": table.columns, "left_out": table.left_out}))
    else:
        read = {
            "embedding": f"{len(table.columns):,} column(s): {listed(table.columns)}",
            "left out": explained(table.left_out),
        }
        shown = "\n".join([str(reports), *(f"  {name:<11}{text}" for name, text in read.items() if text)])
        encoding = sys.stdout.encoding or "utf-8"  # which may lack the labels' letters
        print(shown.encode(encoding, "backslashreplace").decode(encoding))
    if plot:
        _draw(only or reports, plot.expanduser())


def _plain(report: Report) -> dict[str, Any]:
    classes = report.classes.set_index("label").sort_index()
    return {name: getattr(report, name) for name in _FIELDS} | {
        "classes": classes.rows.to_dict(),
        "class_risks": classes.drop(columns="rows").to_dict("index"),
    }


def _draw(found: Report | Reports, path: Path) -> None:
    import matplotlib.pyplot as plt

    from privtune.lab.figures import use_style

    use_style()
    figure, content = cast(plt.Figure, found.plot().figure), io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), bbox_inches="tight")
    plt.close(figure)
    write_atomically(path, content.getvalue())
