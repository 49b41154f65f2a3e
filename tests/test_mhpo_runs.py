import json

import pandas as pd
import pytest

import privtune as pt
from conftest import ROOT
from privtune import data

HEADER = "architecture,dataset,main_task,sensitive_task,config_hash,budget,"
HEADER += "head,loss,optimizer,batch_size,weight_decay,lr,MA,PR"
ROW = "Baseline,CelebA,Gray_Hair,Male,01e100,13,Baseline,Focal,Adam,74,1e-05,0.007,0.96,0.25"


def read(folder, text):
    (folder / "mhpo_runs").mkdir(exist_ok=True)
    (folder / "mhpo_runs" / "hpo_dataset.csv").write_bytes(text.encode())
    return data.load("mhpo_runs", folder)


def test_the_authors_words_become_ours(tmp_path):
    found = read(tmp_path, f"{HEADER}\n{ROW}\n")
    row = found["all"].x.iloc[0]
    assert row[["body", "head", "main", "private"]].tolist() == ["VGG16", "Linear", "gray_hair", "gender"]
    assert (row.configuration, row.accuracy, row.risk) == ("01e100", 0.96, 0.25)
    assert set(row.index) == set(data.reader("mhpo_runs").stand_in()["all"].x)
    assert read(tmp_path, f"\ufeff{HEADER}\r\n\r\n{ROW}\r\n{',' * 13}\r\n").fingerprint == found.fingerprint


@pytest.mark.parametrize(
    "text",
    [
        "",
        HEADER,
        "<html>",
        f"{HEADER}\n{ROW[:-5]}",
        f"{HEADER}\n{ROW.replace('Adam', 'x')}",
        f"{HEADER}\n{ROW[:-4]}inf",
    ],
)
def test_another_file_is_refused(text, tmp_path):
    with pytest.raises(pt.InputError, match="Get it again"):
        read(tmp_path, text)


def test_the_real_file(real_data):
    runs = data.load("mhpo_runs", real_data("mhpo_runs"))["all"].x
    assert (len(runs), runs.groupby(["faces", "body", "main", "private"]).ngroups) == (1857, 16)


def test_the_floors_that_the_notebook_quotes_are_those_of_our_tables():
    cells = json.loads((ROOT / "notebooks" / "18_authors_runs.ipynb").read_bytes())["cells"]
    lines = [line.split() for cell in cells for line in cell["source"] if line.startswith(("FairFace ", "CelebA "))]
    tables = {"FairFace": "leakage-table2.csv", "CelebA": "leakage-table5.csv"}
    assert len(lines) == 16
    for faces, _, main, private, *numbers in lines:
        table = pd.read_csv(ROOT / "results" / "laptop" / "tables" / tables[faces])
        assert set(table.floor[(table.main == main) & (table.private == private)]) == {float(numbers[-1])}
