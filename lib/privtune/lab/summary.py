"""The pages that are generated from claims.csv: every verdict, and the README's headline figures."""

import os
import re
from pathlib import Path

import pandas as pd

from privtune.errors import InputError
from privtune.lab.engine.options import notebooks_folder
from privtune.lab.sizes import read_sizes
from privtune.lab.tables import markdown

VERDICTS = ["holds", "unclear", "fails", "not run"]
_CIFAR = "ResNet-26 of width {training[width]}; {rows[support]:,} support and {rows[holdout]:,} holdout images"
_FACES = "width {setup[width]}; {faces[train]:,} faces of {setup[pixels]} px; up to {setup[budgets][1]} epochs"
_AMAZON = "{shape[words]:,} words of width {shape[width]}; {queries:,} queries; {seeds} seeds"
_SEARCHES = _FACES + "; {trials} trials a search"
_ADULT = "all of Adult; {networks} source networks; {queries:,} queries"

# Each notebook's result ids, and its scale in terms of its own sizes.
RESULTS = {
    "01_toy_gaussians": ("feedback-fig2 feedback-fig8", "90 points a domain; {seeds} seeds"),
    "02_adult": ("feedback-fig1b feedback-fig3a feedback-fig6a feedback-fig6b", _ADULT),
    "03_adult_fairness": ("feedback-fig5", _ADULT + "; {runs} runs"),
    "04_amazon": ("feedback-fig3b feedback-fig3c feedback-fig7", _AMAZON),
    "05_cifar10c": ("feedback-fig4a feedback-fig4b feedback-table1", _CIFAR),
    "06_layerwise_ablations": ("feedback-fig6c feedback-fig9 feedback-b4 feedback-visda", _CIFAR),
    "07_fairface_adversary": ("leakage-fig2a leakage-fig2b", "VGG16 of " + _FACES),
    "08_fairface_search": ("leakage-fig3", "VGG16 of " + _SEARCHES),
    "09_fairface_defences": ("leakage-table2 leakage-table3 leakage-fig7 leakage-fig8", "VGG16 of " + _SEARCHES),
    "10_fairface_hyperparameters": ("leakage-fig4 leakage-fig5a leakage-fig5b leakage-fig6", "VGG16 of " + _SEARCHES),
    "11_fairface_inception_resnet": ("leakage-table4", "IR-SE-50 of " + _SEARCHES),
    "12_celeba": ("leakage-table5", "VGG16 of " + _SEARCHES),
    "13_guided_search": ("beyond-guided", _CIFAR),
    "14_stronger_adversaries": ("beyond-audit", "VGG16 of " + _SEARCHES),
}

# How the claims that the README repeats begin.
HEADLINES = ("LCPS has a lower error than BN", "LCPS has a lower error than Tent", "MO-HPO cuts risk by 5 to 20 points")
_MARKED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)


def claims_markdown(claims: pd.DataFrame) -> str:
    """Claims as a table for reading, with each interval beside its value."""
    ours = [f"{row.ours} [{row.low}, {row.high}]" if row.ours else "" for row in claims.itertuples()]
    return markdown(claims.assign(ours=ours)[["id", "claim", "paper", "ours", "verdict"]])


def sections(claims: pd.DataFrame, profile: str, folder: Path, seen_from: Path) -> str:
    """For each notebook: its scale, links to its files in the results `folder`, and its claims.

    An id without a claim is listed as not run.
    """
    text, base = [], Path(os.path.relpath(folder, seen_from))
    for notebook in sorted({*RESULTS, *claims.notebook}):
        rows, (names, scale) = claims[claims.notebook == notebook], RESULTS.get(notebook, ("", ""))
        ids, source = list(dict.fromkeys([*names.split(), *rows.id])), notebooks_folder() / f"{notebook}.ipynb"
        absent = [{"id": name, "verdict": "not run"} for name in ids if name not in set(rows.id)]
        links = [
            f"[{path.stem} ({kind[:-1]})]({(base / kind / path.name).as_posix()})"
            for name in ids
            for kind, ending in (("figures", "png"), ("tables", "csv"))
            for pattern in (name, f"{name}-*")
            for path in sorted((folder / kind).glob(f"{pattern}.{ending}"))
        ]
        text.append(f"## {notebook}")
        if scale and source.exists():
            text.append(f"Scale (`{profile}`): {scale.format(**read_sizes(source, profile))}.")
        text += [", ".join(links), claims_markdown(pd.concat([rows, pd.DataFrame(absent)]).fillna(""))]
    return "\n\n".join(filter(None, text))


def results_page(claims: pd.DataFrame, profile: str, folder: Path) -> str:
    return (
        f"# Results of the `{profile}` profile\n\n"
        "`privtune run` writes this page from `claims.csv`. Brackets hold 95% intervals. A claim `holds` if its "
        "whole interval meets its rule, `fails` if none of it does, and is `unclear` otherwise. The column "
        "`paper` quotes the paper, whose scale may differ from this profile's.\n\n"
        f"{sections(claims, profile, folder, folder)}\n"
    )


def tally(claims: pd.DataFrame, by: pd.Series) -> pd.DataFrame:
    """How many claims have each verdict."""
    return pd.crosstab(by, claims.verdict).reindex(columns=VERDICTS, fill_value=0)


def with_headlines(readme: str, claims: pd.DataFrame) -> str:
    """The README with its generated part written anew."""
    if not _MARKED.search(readme):
        raise InputError("README.md has lost its <!-- generated --> and <!-- end --> lines. Restore them.")
    chosen = claims[claims.claim.str.startswith(HEADLINES)]
    counts = tally(claims, claims.id.str.partition("-")[0])
    owners = {"feedback": "the feedback paper's", "leakage": "the leakage paper's", "beyond": "our own"}
    sentences = [
        f"Of {owner} {counts.loc[key].sum()} claims, {counts.holds[key]} hold, {counts.fails[key]} fail and "
        f"{counts.unclear[key]} are unclear."
        for key, owner in owners.items()
        if key in counts.index
    ]
    table = claims_markdown(chosen.assign(claim=[text.partition(". Rule: ")[0] for text in chosen.claim]))
    return _MARKED.sub(lambda _: "\n".join(sentences) + f"\n\n{table}\n", readme)
