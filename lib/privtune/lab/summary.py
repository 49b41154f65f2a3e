"""The pages that are generated from claims.csv: every verdict, and the README's headline claims."""

import json
import os
import re
from pathlib import Path

import pandas as pd

from privtune.errors import InputError
from privtune.lab.engine.options import notebooks_folder
from privtune.lab.tables import markdown

VERDICTS = ["holds", "unclear", "fails", "untestable", "not run"]
SCALES = "scales.json"
VERDICT = "verdict.md"  # what a folder's results come to, in its author's words
# What a result's id begins with.
SOURCES = {
    "feedback": "Fine-Tuning from Limited Feedbacks",
    "leakage": "On the Impact of Hyper-Parameters on the Privacy of Deep Neural Networks",
    "beyond": "Our own additions",
}
_MARKED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)


def read_scales(folder: Path) -> dict[str, str]:
    """What each notebook said of its sizes when it last wrote to the results `folder`."""
    try:
        return dict(json.loads((folder / SCALES).read_bytes())["scales"])
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / SCALES} cannot be read. Delete it: the notebooks write it again.") from None


def source_of(claims: pd.DataFrame) -> pd.Series:
    return claims.id.map(lambda name: name.partition("-")[0])


def wording(claim: str) -> str:
    """A claim without its rule."""
    return claim.partition(". Rule: ")[0]


def claims_markdown(claims: pd.DataFrame) -> str:
    """Claims as a table for reading, with each interval beside its value."""
    verdicts = [
        f"{row['verdict']} (control: {row['control']})" if row["verdict"] == "untestable" else row["verdict"]
        for row in claims.to_dict("records")
    ]
    shown = claims.assign(ours=_with_intervals(claims), verdict=verdicts)
    return markdown(shown[["key" if "key" in shown else "id", "claim", "paper", "ours", "verdict"]])


def _with_intervals(claims: pd.DataFrame) -> list[str]:
    return [f"{row.ours} [{row.low}, {row.high}]" if row.ours else "" for row in claims.itertuples()]


def _link(text: str, path: Path, seen_from: Path) -> str:
    return f"[{text}]({Path(os.path.relpath(path, seen_from)).as_posix()})"


def _files(result: str, folder: Path) -> list[Path]:
    return [
        path
        for kind, ending in (("figures", "png"), ("tables", "csv"))
        for pattern in (result, f"{result}-*")
        for path in sorted((folder / kind).glob(f"{pattern}.{ending}"))
    ]


def headlines(claims: pd.DataFrame, folder: Path, seen_from: Path) -> str:
    """For each paper: its count of verdicts, and its headline claims with links to their figures and notebooks."""
    text = []
    for source, title in SOURCES.items():
        own = claims[source_of(claims) == source]
        rows = own[own.headline == "yes"]
        if rows.empty:
            continue
        counts = own.verdict.value_counts()
        counted = ", ".join(f"{verdict} {counts[verdict]}" for verdict in VERDICTS if verdict in counts)
        table = rows.assign(claim=rows.claim.map(wording), ours=_with_intervals(rows))
        lines = markdown(table[["claim", "paper", "ours", "verdict"]]).splitlines()
        links = ["see", "---"]
        for row in rows.itertuples():
            notebook = _link(row.notebook[:2], notebooks_folder() / f"{row.notebook}.ipynb", seen_from)
            evidence = [_link(path.parent.name[:-1], path, seen_from) for path in _files(row.id, folder)[:1]]
            links.append(", ".join([notebook, *evidence]))
        text.append(f"**{title}.** All {len(own)} claims, controls included: {counted}.")
        text.append("\n".join(f"{line} {link} |" for line, link in zip(lines, links, strict=True)))
    return "\n\n".join(text)


def sections(claims: pd.DataFrame, profile: str, folder: Path, seen_from: Path) -> str:
    """For each notebook that makes claims: its scale, links to its files in the results `folder`, and its claims."""
    text, scales = [], read_scales(folder)
    judging = [path.stem for path in notebooks_folder().glob("[0-9]*.ipynb") if b"lab.finish()" in path.read_bytes()]
    for notebook in sorted({*judging, *claims.notebook}):
        rows = claims[claims.notebook == notebook]
        paths = dict.fromkeys(path for result in rows.id for path in _files(result, folder))
        text += [
            f"## {notebook}",
            f"Scale (`{profile}`): {scales[notebook]}." if scales.get(notebook) else "",
            ", ".join(_link(f"{path.stem} ({path.parent.name[:-1]})", path, seen_from) for path in paths),
            claims_markdown(rows) if len(rows) else "Not run.",
        ]
    return "\n\n".join(filter(None, text))


def results_page(claims: pd.DataFrame, profile: str, folder: Path) -> str:
    parts = [
        f"# Results of the `{profile}` profile",
        (folder / VERDICT).read_text("utf-8").strip() if (folder / VERDICT).exists() else "",
        "![The headline claims](figures/headlines.png)" if (folder / "figures" / "headlines.png").exists() else "",
        "`privtune run` writes this page from `claims.csv`. Brackets hold 95% intervals, which for headline claims are "
        "widened to hold together. A claim `holds` if its whole interval meets its rule, `fails` if none of it does, "
        "and is `unclear` otherwise. It is `untestable` if its control does not show that the effect had room here. "
        "The column `paper` quotes the paper, whose scale may differ from this profile's.",
        headlines(claims, folder, folder),
        sections(claims, profile, folder, folder),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def tally(claims: pd.DataFrame, by: pd.Series) -> pd.DataFrame:
    """How many claims have each verdict."""
    return pd.crosstab(by, claims.verdict).reindex(columns=VERDICTS, fill_value=0)


def with_headlines(readme: str, claims: pd.DataFrame) -> str:
    """The README with its generated part written anew."""
    if not _MARKED.search(readme):
        raise InputError("README.md has lost its <!-- generated --> and <!-- end --> lines. Restore them.")
    root = notebooks_folder().parent
    return _MARKED.sub(lambda _: headlines(claims, root / "results" / "laptop", root) + "\n", readme)
