"""Each notebook from scratch in the quick profile, and what is committed of the laptop profile."""

import re

import nbformat
import pandas as pd
import papermill
import pytest

from conftest import ROOT
from privtune.lab import runner
from privtune.lab.options import Options
from privtune.lab.records import read_record

RESULTS = {
    "01_toy_gaussians": "feedback-fig2 feedback-fig8",
    "02_adult": "feedback-fig1b feedback-fig3a feedback-fig6a feedback-fig6b",
    "03_adult_fairness": "feedback-fig5",
    "04_amazon": "feedback-fig3b feedback-fig3c feedback-fig7",
    "05_cifar10c": "feedback-fig4a feedback-fig4b feedback-table1",
    "06_layerwise_ablations": "feedback-fig6c feedback-fig9 feedback-b4 feedback-visda",
    "07_fairface_adversary": "leakage-fig2a leakage-fig2b",
    "08_fairface_search": "leakage-fig3",
    "09_fairface_defences": "leakage-table2 leakage-table3 leakage-fig7 leakage-fig8",
    "10_fairface_hyperparameters": "leakage-fig4 leakage-fig5a leakage-fig5b leakage-fig6",
    "11_fairface_inception_resnet": "leakage-table4",
    "12_celeba": "leakage-table5",
    "13_guided_search": "beyond-guided",
    "14_stronger_adversaries": "beyond-audit",
}
LAPTOP = ROOT / "results" / "laptop"
PUBLISHED = set(pd.read_csv(LAPTOP / "claims.csv").notebook)
NOTEBOOKS = pytest.mark.parametrize("path", runner.select(None), ids=lambda path: path.stem)


def claims_with_files(folder, notebook):
    """The notebook's claims, once it is seen that each of its results has claims and both of its files."""
    claims = pd.read_csv(folder / "claims.csv").query("notebook == @notebook")
    assert set(claims.id) == set(RESULTS[notebook].split())
    for name in claims.id:
        endings = {path.suffix for kind in ("figures", "tables") for path in (folder / kind).glob(f"{name}.*")}
        assert {".png", ".pdf"} <= endings or {".csv", ".tex"} <= endings, name
    return claims


@NOTEBOOKS
def test_quick_from_scratch(path, tmp_path):
    outcome = runner.run_notebook(path, Options("quick", out=str(tmp_path)))
    assert outcome.status == "ok", outcome.message
    assert set(claims_with_files(tmp_path, path.stem).verdict) == {"not run"}


@pytest.mark.parametrize("notebook", sorted(PUBLISHED))
def test_the_committed_results_are_complete(notebook):
    claims = claims_with_files(LAPTOP, notebook)
    assert set(claims.id[claims.verdict == "not run"]) <= {"feedback-visda"}


@NOTEBOOKS
def test_the_committed_outputs_are_a_rerun_without_data(path):
    # nbval compares nothing in a cell that was never executed.
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    if path.stem not in PUBLISHED:
        assert not any(cell.outputs for cell in cells)
        return
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any("injected-parameters" in cell.metadata.get("tags", []) for cell in cells)
    printed = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert "computed nothing" in printed and not re.search(r"computed \d|real data|/(home|root|tmp|Users)/", printed)


def test_the_committed_records_are_whole_and_from_real_data():
    paths = list((LAPTOP / "records").rglob("*.json"))
    assert paths and all(read_record(path).intact and '"stand_in": true' not in path.read_text() for path in paths)


def test_a_changed_setting_without_data_names_the_file_and_suggests_quick(tmp_path):
    original = (ROOT / "notebooks" / "02_adult.ipynb").read_text()
    changed = original.replace(r"\"queries\": 1000", r"\"queries\": 900")
    assert changed != original
    (tmp_path / "02_adult.ipynb").write_text(changed)
    with pytest.raises(papermill.PapermillExecutionError) as caught:
        runner.store_outputs(tmp_path / "02_adult.ipynb")
    assert caught.value.ename == "MissingData"
    assert "adult.data" in caught.value.evalue and "quick" in caught.value.evalue
