"""Tables as Markdown, CSV and LaTeX."""

import re
from pathlib import Path

import pandas as pd

from privtune.files import write_atomically


def markdown(table: pd.DataFrame) -> str:
    def line(cells: list[object]) -> str:
        return "| " + " | ".join(re.sub(r"([|$*<`\\])", r"\\\1", " ".join(str(c).split())) for c in cells) + " |"

    rows = [list(table.columns), ["---"] * table.shape[1], *table.astype(object).to_numpy().tolist()]
    return "\n".join(line(row) for row in rows)


def formatted(table: pd.DataFrame, decimals: int) -> pd.DataFrame:
    """`table` as text, with any named index as columns and its floats to `decimals` places."""
    flat = table.reset_index() if any(table.index.names) else table
    return flat.astype(object).map(lambda v: "" if pd.isna(v) else f"{v:.{decimals}f}" if isinstance(v, float) else v)


def save_table(table: pd.DataFrame, folder: Path, name: str) -> None:
    write_atomically(folder / "tables" / f"{name}.csv", table.to_csv(index=False, lineterminator="\n"))
    write_atomically(folder / "tables" / f"{name}.tex", table.to_latex(index=False, escape=True))
