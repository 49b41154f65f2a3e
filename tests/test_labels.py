"""Labels stay text in CSV, LaTeX and Markdown, and numbers stay numbers."""

import csv
import re

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from privtune.lab import Lab, above
from privtune.lab.claims import read_claims
from privtune.lab.intervals import Estimate
from privtune.lab.tables import as_csv, formatted, from_csv, latex, markdown, save_table

LABELS = st.lists(st.sampled_from([*"\\`*_[]()<>|&~$#!=+-@'\",;%{}^ \t\r\n1a", "amp;", "é"]), max_size=10).map("".join)


def cells(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("label", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "- bias", " =A1", "\t=A1", "-1 [2]+A1"])
def test_a_label_that_looks_like_a_formula_is_marked_as_text(tmp_path, label):
    save_table(formatted(pd.DataFrame({label: [-0.5]}, pd.Index([label], name="row")), 2), tmp_path, "t")
    assert cells(tmp_path / "tables" / "t.csv") == [["row", f"'{label}"], [f"'{label}", "-0.50"]]


def test_numbers_and_intervals_are_written_as_they_are():
    values = ["-3", "+2.5", "-1e-05", "-.5", "-12%", "-inf", "-", "-0.12 [-0.30, 0.05]", "<=50K", -7]
    assert [row[0] for row in csv.reader(as_csv(pd.DataFrame({-1: values})).splitlines())] == ["-1", *map(str, values)]


@given(st.lists(LABELS, min_size=1, max_size=20))
@example(["'=1", "''-a", "'a", "a\r=1"])
def test_csv_labels_read_back_as_they_were(labels):
    text = as_csv(pd.DataFrame({"row": "x", "=label": labels}))
    assert from_csv(text)["=label"].tolist() == [re.sub(r"\r\n?", "\n", label) for label in labels]


def test_claims_keep_their_labels_and_negative_numbers_through_rewrites(tmp_path):
    for notebook in ("01_a", "02_b", "03_c"):
        lab = Lab(notebook, out=str(tmp_path))
        lab.claim("id", "=A1 falls", Estimate(-5, -6, -4, "seeds"), above(0), "-2 points")
        lab.finish()
    assert {(row[2][:4], *row[3:7]) for row in cells(tmp_path / "claims.csv")[1:]} == {
        ("'=A1", "'-2 points", "-5", "-6", "-4")
    }
    assert set(read_claims(tmp_path / "claims.csv").paper) == {"-2 points"}
    assert (tmp_path / "README.md").read_text().count("| -2 points | -5 [-6, -4] |") == 3


@given(st.lists(LABELS, min_size=1, max_size=20))
@example(["_a_", "__a__", "~~a~~", "[a](b)", "![a](b)", "&amp;", "&#35;", "<b>", "a\\|b", "a\\", "`a`", "*a*"])
def test_markdown_renders_labels_as_they_are(labels):
    page = markdown(pd.DataFrame({"row": "x", labels[0]: labels}))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(page)
    rendered = [token.children for token in tokens if token.type == "inline"][1::2]
    assert {piece.type for cell in rendered for piece in cell} <= {"text"}
    assert ["".join(piece.content for piece in cell) for cell in rendered] == [
        " ".join(label.split()) for label in [labels[0], *labels]
    ]


@pytest.mark.parametrize(
    ("label", "written"),
    [
        ("a_b & 5% #1 $2 {x}", r"a\_b \& 5\% \#1 \$2 \{x\}"),
        (r"\input ~^", r"\textbackslash{}input \textasciitilde{}\textasciicircum{}"),
        ("<=50K | >50K", r"\textless{}=50K \textbar{} \textgreater{}50K"),
        ("[0, 1]", "{}[0, 1]"),  # after the row above, a bracket or star would belong to its \\
        ("*starred", "{}*starred"),
        ("--fresh", "-{}-fresh"),
        ("two\n\nparagraphs", "two paragraphs"),
        ("-0.5", "-0.5"),
    ],
)
def test_latex_sets_labels_as_they_are(label, written):
    assert latex(pd.DataFrame({label: [label]})).splitlines().count(written + r" \\") == 2
