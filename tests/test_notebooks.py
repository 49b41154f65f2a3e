"""Each notebook from scratch in the quick profile, and what is committed of the laptop profile."""

import re

import nbformat
import pandas as pd
import papermill
import pytest

from conftest import ROOT
from privtune.lab import summary
from privtune.lab.claims import HEADLINES_EACH, read_claims
from privtune.lab.engine import runner
from privtune.lab.engine.options import Options
from privtune.lab.engine.records import read_record

LAPTOP = ROOT / "results" / "laptop"
CLAIMS = read_claims(LAPTOP / "claims.csv")
JUDGING = sorted(set(CLAIMS.notebook))
NOTEBOOKS = pytest.mark.parametrize("path", runner.select(None), ids=lambda path: path.stem)


def claims_with_files(folder, notebook):
    """The notebook's claims, once it is seen that each of its results has claims and both of its files."""
    claims = pd.read_csv(folder / "claims.csv").query("notebook == @notebook")
    assert set(claims.id) == set(CLAIMS.id[CLAIMS.notebook == notebook])
    for name in claims.id:
        endings = {path.suffix for kind in ("figures", "tables") for path in (folder / kind).glob(f"{name}.*")}
        assert {".png", ".pdf"} <= endings or {".csv", ".tex"} <= endings, name
    return claims


@NOTEBOOKS
def test_quick_from_scratch(path, tmp_path):
    outcome = runner.run_notebook(path, Options("quick", out=str(tmp_path)))
    assert outcome.status == "ok", outcome.message
    if path.stem in JUDGING:
        assert set(claims_with_files(tmp_path, path.stem).verdict) == {"not run"}


@pytest.mark.parametrize("notebook", JUDGING)
def test_the_committed_results_are_complete(notebook):
    claims = claims_with_files(LAPTOP, notebook)
    assert set(claims.id[claims.verdict == "not run"]) <= {"feedback-visda"}


@NOTEBOOKS
def test_the_committed_outputs_are_a_rerun_without_data(path):
    if not runner.has_outputs(path):
        assert (
            path.stem not in JUDGING and 'profile = \\"quick\\"' in path.read_text()
        )  # so a reader starts no long run
        return
    # nbval compares nothing in a cell that was never executed.
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("injected-parameters" in cell.metadata.get("tags", []) for cell in cells)
    printed = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert not re.search(r"computed \d|real data|/(home|root|tmp|Users)/|site-packages", printed)
    assert "computed nothing" in printed or path.stem not in JUDGING


def shown(notebook):
    cells = nbformat.read(ROOT / "notebooks" / f"{notebook}.ipynb", 4).cells
    return [output.get("data", {}).get("text/markdown") for cell in cells for output in cell.get("outputs", [])]


@pytest.mark.parametrize("notebook", JUDGING)
def test_claims_csv_is_what_the_records_give(notebook):
    # nbval shows that the stored outputs come from the records.
    assert summary.claims_markdown(CLAIMS.query("notebook == @notebook")) in shown(notebook)


def test_the_generated_pages_follow_claims_csv():
    readme = (ROOT / "README.md").read_text()
    assert summary.with_headlines(readme, CLAIMS) == readme
    assert summary.with_headlines(readme, CLAIMS.assign(verdict="fails")) != readme
    assert summary.results_page(CLAIMS, "laptop", LAPTOP) == (LAPTOP / "README.md").read_text()
    assert summary.sections(CLAIMS, "laptop", LAPTOP, ROOT / "notebooks") in shown("16_claims")
    opening = nbformat.read(ROOT / "notebooks" / "16_claims.ipynb", 4).cells[0].source
    verdict = (LAPTOP / summary.VERDICT).read_text().strip()
    assert all(verdict in page for page in (readme, opening, (LAPTOP / "README.md").read_text()))


def test_a_notebook_without_claims_is_shown_as_not_run():
    every, fewer = CLAIMS, CLAIMS.query("notebook != '03_adult_fairness'")
    unpublished = sum(not runner.has_outputs(path) for path in runner.select(None))
    counts = [summary.results_page(claims, "laptop", LAPTOP).count("Not run.") for claims in (every, fewer)]
    assert counts == [unpublished, unpublished + 1]


@NOTEBOOKS
def test_no_column_is_headed_by_a_bare_number(path):
    headings = re.findall(r"^(\|.*\|)\n\| ---", "\n".join(filter(None, shown(path.stem))), re.MULTILINE)
    assert not [line for line in headings if re.search(r"\| [\d.]+ \|", line)]


def test_keys_controls_and_headlines_are_in_order():
    verdicts, headlines = dict(zip(CLAIMS.key, CLAIMS.verdict, strict=True)), CLAIMS[CLAIMS.headline == "yes"]
    assert CLAIMS.key.is_unique and set(CLAIMS.control) <= {"", *CLAIMS.key}
    assert len(headlines) >= 10 and summary.source_of(headlines).value_counts().max() <= HEADLINES_EACH
    assert all(verdicts.get(control) == "holds" for control in headlines.control[headlines.verdict == "fails"])


@NOTEBOOKS
def test_every_link_opens_from_the_folder_that_jupyterlab_is_given(path):
    root = ROOT / re.search(r"jupyter lab --notebook-dir=(\S+) ", (ROOT / "README.md").read_text())[1]
    written = [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown"]
    prose = re.sub(r"```.*?```", "", "\n".join(filter(None, written + shown(path.stem))), flags=re.DOTALL)
    for link in re.findall(r"(?<!\\)\]\((?!https?:)([^)#]+)", prose):
        target = (path.parent / link).resolve()
        assert target.is_file() and target.is_relative_to(root), link


@NOTEBOOKS
def test_no_notebook_imports_the_engine_and_the_library_names_none(path):
    assert "lab.engine" not in path.read_text()
    assert not [each for each in (ROOT / "lib").rglob("*.py") if path.stem in each.read_text()]


def test_every_result_of_both_papers_has_a_notebook():
    feedback = "fig1b fig2 fig3a fig3b fig3c fig4a fig4b fig5 fig6a fig6b fig6c fig7 fig8 fig9 table1 b4 visda"
    leakage = "fig2a fig2b fig3 fig4 fig5a fig5b fig6 fig7 fig8 table2 table3 table4 table5"
    sources = {"feedback": feedback, "leakage": leakage, "beyond": "guided audit"}
    wanted = [f"{source}-{name}" for source, names in sources.items() for name in names.split()]
    assert set(CLAIMS.id) >= set(wanted)


def test_the_many_tasks_are_all_that_their_rule_admits():
    fair, run = (pd.read_csv(LAPTOP / "tables" / f"leakage-many-tasks{end}.csv") for end in ("-fair", ""))
    assert set(fair.attribute) == set(run.main)


def test_the_committed_records_are_whole_and_from_real_data():
    paths = list((LAPTOP / "records").rglob("*.json"))
    assert paths and all(read_record(path).intact and '"stand_in": true' not in path.read_text() for path in paths)


def test_a_changed_setting_without_data_names_the_file_and_suggests_quick(tmp_path):
    original = (ROOT / "notebooks" / "02_adult.ipynb").read_text()
    changed = original.replace("lab.sizes(CensusSizes)", "lab.sizes(CensusSizes, queries=900)")
    assert changed != original
    (tmp_path / "02_adult.ipynb").write_text(changed)
    with pytest.raises(papermill.PapermillExecutionError) as caught:
        runner.store_outputs(tmp_path / "02_adult.ipynb")
    assert caught.value.ename == "MissingData"
    assert "adult.data" in caught.value.evalue and "quick" in caught.value.evalue
