"""`privtune audit`: the leakage of the embeddings in someone's own file."""

import io
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from privtune.data.files.embeddings import MAX_MEGABYTES, explained, listed, read_embeddings
from privtune.errors import InputError
from privtune.files import write_atomically
from privtune.leakage.auditing import Report, audit

_PICTURES = (".png", ".pdf", ".svg")


def audit_file(
    file: Annotated[Path, typer.Argument(help="CSV, TSV, Parquet or NPZ, with embeddings and their labels.")],
    private: Annotated[str, typer.Option(help="The column that the embeddings should not reveal.")],
    main: Annotated[str | None, typer.Option(help="The column of the main task's labels, for the floor.")] = None,
    subjects: Annotated[str | None, typer.Option(help="The column of ids, if one person has several rows.")] = None,
    columns: Annotated[
        str | None, typer.Option(help="The embedding's columns, such as 'emb_*,norm'. Default: the likely ones.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the verdict in this PNG, PDF or SVG file.")] = None,
    seed: Annotated[int, typer.Option(help="Another split of the rows, and other adversaries.")] = 0,
    max_mb: Annotated[int, typer.Option(help="The most megabytes to read, on disk or unpacked.")] = MAX_MEGABYTES,
) -> None:
    """Measure how much the embeddings in FILE reveal of a private attribute."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot needs a file name that ends in {', '.join(_PICTURES)}, not '{plot}'.")
    patterns = [pattern.strip() for pattern in (columns or "").split(",") if pattern.strip()]
    table = read_embeddings(file, private, main, subjects, columns=patterns, megabytes=max_mb)
    report = audit(table.x, table.private, table.main, subjects=table.subjects, seed=seed)
    classes, verdict = dict(sorted(Counter(table.private).items())), _verdict(report, private, main)
    if as_json:
        measured = {name: getattr(report, name) for name in ("risk", "interval", "floor", "rows", "adversary")}
        read = {"classes": classes, "columns": table.columns, "left_out": table.left_out}
        print(json.dumps(measured | {"verdict": verdict} | read))
    else:
        low, high = report.interval
        lines = {
            "risk": f"{report.risk:.3f} (95% interval {low:.3f} to {high:.3f}), found by the {report.adversary}; "
            f"0 is chance and {1 - 1 / len(classes):.3f} is certainty",
            "floor": "" if report.floor is None else f"{report.floor:.3f}, from '{main}' alone",
            "rows": f"{report.rows:,}: {listed([f'{name} ({count:,})' for name, count in classes.items()])}",
            "embedding": f"{len(table.columns):,} column(s): {listed(table.columns)}",
            "left out": explained(table.left_out),
        }
        shown = "\n".join([verdict, *(f"  {name:<11}{text}" for name, text in lines.items() if text)])
        encoding = sys.stdout.encoding or "utf-8"  # which may lack the labels' letters
        print(shown.encode(encoding, "backslashreplace").decode(encoding))
    if plot:
        _draw(report, private, plot.expanduser())


def _verdict(report: Report, private: str, main: str | None) -> str:
    low, high = report.interval
    if low <= 0:
        return (
            f"No leak of '{private}' was found: a risk of up to {high:.2f} is possible, and more for other adversaries."
        )
    if report.floor is None:
        return f"The embeddings reveal '{private}'."
    more = "more than" if low > report.floor else "but not clearly more than"
    return f"The embeddings reveal '{private}', {more} '{main}' alone does."


def _draw(report: Report, private: str, path: Path) -> None:
    from matplotlib.figure import Figure

    from privtune.lab.audit_figure import draw_report
    from privtune.lab.figures import use_style

    use_style()
    figure, content = Figure(figsize=(5.5, 3.2)), io.BytesIO()
    draw_report(ax := figure.subplots(), report)
    ax.set_title(f"What the embeddings reveal of {private} ({report.rows:,} rows)", parse_math=False)
    figure.savefig(content, format=path.suffix[1:].lower(), bbox_inches="tight")
    write_atomically(path, content.getvalue())
