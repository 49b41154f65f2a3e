"""Tables as Markdown, CSV and LaTeX, in each of which a label stays text."""

import io
import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from privtune.files import write_atomically

# An underscore inside a word, a bracket that ends no link and a lone ampersand mean nothing, and stay legible.
_MARKDOWN = re.compile(r"[|$*<`~\\]|(?<![^\W_])_|_(?![^\W_])|\](?=\()|&(?=#?\w+;)")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|inf|nan)%?"
# What a spreadsheet would evaluate, behind any marks that are already there. A number may have its interval.
_FORMULA = re.compile(rf"'*\s*(?!{_NUMBER}(?: \[{_NUMBER}, {_NUMBER}\])?\Z)[-+=@].", re.DOTALL)
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def markdown(table: pd.DataFrame) -> str:
    def line(cells: list[object]) -> str:
        return "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", " ".join(str(c).split())) for c in cells) + " |"

    rows = [list(table.columns), ["---"] * table.shape[1], *table.astype(object).to_numpy().tolist()]
    return "\n".join(line(row) for row in rows)


def as_csv(table: pd.DataFrame) -> str:
    """A label that a spreadsheet would take for a formula gets an apostrophe in front, which marks it as text."""

    def marked(label: str) -> str:
        label = re.sub(r"\r\n?", "\n", label)  # a bare carriage return is not quoted, and would start a row
        return f"'{label}" if _FORMULA.match(label) else label

    return _relabelled(table, marked).to_csv(index=False, lineterminator="\n")


def from_csv(text: str) -> pd.DataFrame:
    """The table that `as_csv` wrote, as text."""
    table = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
    return _relabelled(table, lambda label: label.removeprefix("'") if _FORMULA.match(label) else label)


def latex(table: pd.DataFrame) -> str:
    def escaped(label: str) -> str:
        # Empty braces keep a leading [ or * from the row above's \\, and two hyphens from becoming a dash.
        return re.sub(r"^(?=[\[*])|(?<=-)(?=-)", "{}", " ".join(label.split()).translate(_LATEX))

    return _relabelled(table, escaped).to_latex(index=False, escape=False)


def formatted(table: pd.DataFrame, decimals: int) -> pd.DataFrame:
    """`table` as text, with any named index as columns and its floats to `decimals` places."""
    flat = table.reset_index() if any(table.index.names) else table
    return flat.astype(object).map(lambda v: "" if pd.isna(v) else f"{v:.{decimals}f}" if isinstance(v, float) else v)


def save_table(table: pd.DataFrame, folder: Path, name: str) -> None:
    write_atomically(folder / "tables" / f"{name}.csv", as_csv(table))
    write_atomically(folder / "tables" / f"{name}.tex", latex(table))


def _relabelled(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """`table` with `change` applied to the text of its cells and its headings."""

    def changed(value: object) -> object:
        return value if pd.api.types.is_number(value) else change(str(value))

    return table.map(changed, na_action="ignore").rename(columns=changed)
