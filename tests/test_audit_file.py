"""`privtune audit`, on files as people save them."""

import base64
import gzip
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from safetensors.numpy import save
from typer.testing import CliRunner

from privtune.audit_command import audit_file
from privtune.data.files.embeddings import read_embeddings
from privtune.data.files.numbers import decimal_mark, to_numbers
from privtune.data.files.tables import TEXT
from privtune.errors import InputError
from privtune.leakage import panel

ROWS = 40
X = np.random.default_rng(0).normal(size=(ROWS, 3)).round(4)
GROUP, TASK = np.array(["a b", "é"] * 20), np.arange(ROWS) // 2 % 2
FRAME = pd.DataFrame(X, columns=["e0", "e1", "e2"]).assign(group=GROUP, task=TASK)
CSV = FRAME.to_csv(index=False)
VECTORS = FRAME[["group", "task"]].assign(e=list(X))


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def arrow(table):
    parquet.write_table(pa.table(table), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def saved_and_read(content, private="group", main="task", **options):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_embeddings(tmp_path / "file", private, main, **options)

    return saved_and_read


def printed(form):
    return VECTORS.assign(e=[form(vector) for vector in X.tolist()], score=X[::-1, 0]).to_csv(index=False)


def joined(mark, entry="{}"):
    return lambda vector: mark.join(map(entry.format, vector))


RECORDS = VECTORS.assign(e=X.tolist(), score=X[::-1, 0])
FORMS = {
    "NumPy's scalars": printed(lambda v: repr(list(np.array(v)))),
    "NumPy's repr": printed(lambda v: repr(np.array(v, np.float32))),
    "a tensor": printed(lambda v: f"tensor([{v}], device='cuda:0', grad_fn=<MeanBackward1>)"),
    "TensorFlow's": printed(lambda v: f"tf.Tensor({np.array(v)}, shape=(3,), dtype=float32)"),
    "PostgreSQL's": printed(lambda v: "{" + joined(",")(v) + "}"),
    "a tuple": printed(tuple),
    "R's": printed(lambda v: f"c{tuple(v)}"),
    "bare commas": printed(joined(",")),
    "bare spaces": printed(joined(" ", "{:e}")),
    "bare, decimal commas": printed(lambda v: joined(";")(v).replace(".", ",")),
    "a tensor a column": FRAME.assign(**{f"e{i}": [f"tensor({n})" for n in X[:, i]] for i in range(3)}).to_csv(),
    "JSON Lines": RECORDS.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "a JSON array": RECORDS.to_json(orient="records", indent=2).encode("utf-16"),
    "plain": CSV,
    "pandas index": FRAME.to_csv(),
    "tabs, UTF-16": FRAME.to_csv(sep="\t").encode("utf-16"),
    "semicolons, Windows": FRAME.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n").encode("cp1252"),
    "quoted decimal commas": FRAME.to_csv(decimal=",", index=False),
    "title and blanks": "\ufeffEmbeddings, group,,,\n\n" + CSV.replace("\n", "\n,,,,\n"),
    "mixed case": CSV.replace("a b", " A  B ", 7)
    .replace("é", "É", 3)
    .replace("group", "Group ")
    .replace(",1\n", ",1.0\n", 4),
    "R's row names": FRAME.to_csv(index_label=False),
    "joined files": FRAME[:9].to_csv(index=False) + FRAME[9:].to_csv(index=False),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "gzip": gzip.compress(CSV.encode(), mtime=0),
    "printed arrays": VECTORS.to_csv(),
    "printed lists": VECTORS.assign(e=X.tolist()).to_csv(),
    "parquet": FRAME.astype({"group": "category"}).set_index(X[:, 0] * 2).rename_axis("t").to_parquet(),
    "parquet, labels as index": FRAME.set_index("group").to_parquet(),
    "parquet lists": VECTORS.assign(tags=[["x"] * (n % 3) for n in range(ROWS)], meta=[{"k": 1}] * ROWS).to_parquet(),
    "parquet tensors": arrow({"e": pa.FixedShapeTensorArray.from_numpy_ndarray(X), "group": GROUP, "task": TASK}),
    "npz": npz(e=X, group=GROUP, task=TASK, ids=np.arange(ROWS), names=np.array(["p", "q"]), epoch=3),
    "npz, bytes": npz(e=X.astype(">f8")[:, None], group=np.char.encode(GROUP, "utf-8"), task=TASK[:, None] * 1.0),
    "npz, records": npz(rows=FRAME.to_records(column_dtypes={"group": "U3"})),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(read, form):
    found = read(FORMS[form])
    np.testing.assert_array_equal(found.x, X)
    assert found.private.tolist() == GROUP.tolist() and found.main.tolist() == [str(label) for label in TASK]


@given(
    values=st.lists(st.integers(-(10**9), 10**9), min_size=1),
    group=st.sampled_from(["", " ", "'", "\u202f", "other"]),
    mark=st.sampled_from(".,"),
    minus=st.sampled_from("-\u2212"),
)
def test_numbers_in_any_locale(values, group, mark, minus):
    marks = {",": ".,".replace(mark, "") if group == "other" else group, ".": mark, "-": minus}
    cells = pd.Series([f"{value / 100:,.2f}".translate(str.maketrans(marks)) for value in values], dtype=TEXT)
    assert to_numbers(cells, decimal_mark([cells], "")).tolist() == [value / 100 for value in values]


@pytest.mark.parametrize(
    "names", [["e0", "e1", "e2"], ["0", "1", "2"], ["width", "valid", "humid"], ["id_e0", "id_e1", "id_e2"]]
)
def test_an_index_or_id_is_never_taken(read, names):
    repeated, shuffled = np.arange(ROWS) // 2, np.random.default_rng(0).permutation(1000)[:ROWS]
    ids = {"Unnamed: 0": repeated, "user_id": repeated, "PatientID": repeated, "ticket": shuffled, "3": range(ROWS)}
    text = FRAME.set_axis([*names, "group", "task"], axis=1).assign(**ids, note="seen").to_csv()
    for columns in ([], ["*"]):
        found = read(text, columns=columns)
        assert found.columns == names
        assert found.left_out == dict.fromkeys(["", *ids], "an index or id") | {"note": "no numbers"}


def test_a_series_is_the_embedding_and_columns_overrules_it(read):
    text = FRAME.assign(age=TASK * 30.5, hot0=TASK, hot1=1 - TASK).assign(e3=X[:, 0] / 2).to_csv(index=False)
    assert read(text).columns == ["e0", "e1", "e2", "e3"] and list(read(text).left_out) == ["age", "hot0", "hot1"]
    assert read(text, columns=["E[01]", "age"]).columns == ["e0", "e1", "age"]
    two = npz(e=X, logits=X[:, :2] * 2, group=GROUP, task=TASK)
    with pytest.raises(InputError, match=r"several series.*e, logits"):
        read(two)
    assert read(two, columns=["logits"]).left_out == {"e": "not in --columns"}


def test_a_quantised_embedding_is_not_taken_for_ids(read):
    codes = (X * 10**4).round().astype(int)
    assert len(set(codes[:, 0])) == ROWS
    np.testing.assert_array_equal(read(npz(e=codes, group=GROUP, task=TASK)).x, codes)


def changed(column, value):
    frame = FRAME.astype(object)
    frame.loc[2, column] = value
    return frame


def beside(cells, name="z"):
    return FRAME[["group", "task"]].assign(**{name: cells}, x1=X[:, 0], x2=X[:, 1])


FAULTS = {
    "'z' could not be read.*AAAA.*is x1, x2": beside(
        [base64.b64encode(bytes(60) + v.tobytes()).decode() for v in X]
    ).to_csv(),
    "'faceVec' could not be read": beside([v.tobytes().hex() for v in X], "faceVec").to_csv(),
    "'z' could not be read.*0:": beside([dict(enumerate(v)) for v in X.tolist()]).to_csv(),
    "'z' could not be read.*different lengths": beside([X[: 1 + n % 3, 0].tolist() for n in range(ROWS)]).to_csv(),
    "'z' could not be read.*neither numbers nor text": beside([b"\xff" + v.tobytes() for v in X]).to_parquet(),
    "'z' could not be read.*pickled": npz(z=X.astype(object), score=X[:, 0], group=GROUP, task=TASK),
    "'z' could not be read.*3 rows": npz(z=X.T, score=X[:, 0], group=GROUP, task=TASK),
    "several series.*codes, umap": npz(codes=(X * 9).astype(np.int8), umap=X[:, :2], group=GROUP, task=TASK),
    "short vector, 'place'": FRAME.set_axis([*"abc", "group", "task"], axis=1).assign(place="1.5, 2.5").to_csv(),
    "line 3: not a whole JSON": '{"e": [1, 2]}\n\n{"e": [1, ',
    "not closed": RECORDS.to_json(orient="records")[:-1],
    "value .'NA'.*--missing": changed("group", "NA").to_csv(),
    "cut short or damaged .*header": save({"e": X})[:-9],
    "line 4: column 'e1' has a missing value": changed("e1", None).to_csv(),
    "line 2: column 'e1' has a missing value": FRAME.assign(e1=None).to_csv(),
    "line 4: column 'e1' has '#DIV/0!'": changed("e1", "#DIV/0!").to_csv(),
    "line 4: column 'e0' has '1,5'": changed("e0", "1,5").to_csv(),
    "line 4: column 'group' has a missing": changed("group", "N/A").to_csv(),
    "row 2 .*'task' has a missing": changed("task", None).to_parquet(),
    "row 2 .*'e2' has 'inf'": changed("e2", np.inf).to_parquet(),
    "line 4: 6 value.* under 5 headings": changed("group", "a;b").to_csv(index=False).replace(";", ","),
    "line 42: 2 value.* under 5 headings": CSV + "0.1,0.",
    "no column 'group'. It has: e0, e1, e2, grp, task": CSV.replace("group", "grp"),
    "2 columns called 'group'": CSV.replace("e2", "group"),
    "'1,234' may mark decimals or thousands": "e;group;task\n1,234;a;0\n12;b;1\n",
    "header and no rows": CSV.splitlines()[0],
    "has no rows": FRAME[:0].to_parquet(),
    "is empty": "\n",
    "neither text": b"\x89PNG\0\0",
    "shortened with '...'": VECTORS.assign(e=list(np.zeros((ROWS, 2000)))).to_csv(),
    "row 2 .*'e' has 0 value.* most rows have 3": VECTORS.assign(e=[*X[:2], None, *X[3:]]).to_parquet(),
    "e: 3 rows for 40 labels": npz(e=X.T, group=GROUP, task=TASK),
    "39 of 'task' for 40 rows": npz(e=X, group=GROUP, task=TASK[1:]),
    "100,001 values a row": npz(e=np.zeros((2, 100_001), bool)),
    "several values a row": npz(e=X, group=np.eye(2)[TASK], task=TASK),
    "cut short or damaged .*zip": FORMS["npz"][:-30],
    "cut short or damaged .*Parquet": FORMS["parquet"][:-30],
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named(read, cause):
    with pytest.raises(InputError, match=cause):
        read(FAULTS[cause])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(read, tmp_path):
    traps = np.array([Trap(sprung := tmp_path / "sprung")] * ROWS)
    assert read(npz(e=X, group=GROUP, task=TASK, notes=traps)).left_out == {"notes": "pickled objects"}
    for content in (npz(e=X, group=traps, task=TASK), npz(e=traps, group=GROUP, task=TASK), pickle.dumps(traps)):
        with pytest.raises(InputError, match="pickle"):
            read(content)
    assert not sprung.exists()
    pickle.loads(pickle.dumps(traps))
    assert sprung.exists()


def overstated():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive, archive.open("e.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"shape": (10**7, 10**6), "fortran_order": False, "descr": "<f8"})
    return file.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        lambda: CSV * 1000,
        lambda: gzip.compress(b"0" * 2 * 10**6),
        lambda: npz(e=np.zeros((1000, 200))),
        lambda: npz(e=np.zeros((1000, 200), np.int8)),
        overstated,
        lambda: arrow({"e": np.zeros(200_000)}),
        lambda: arrow({"note": ["x" * 10_000] * 200}),
        lambda: arrow({"note": pa.array(["x" * 10_000] * 200).dictionary_encode()}),
    ],
    ids=["on disk", "gzip", "npz", "small values", "npz header", "parquet", "repeated text", "categories"],
)
def test_a_file_that_is_or_unpacks_past_the_limit_is_refused(read, make):
    assert read(CSV, megabytes=1).columns
    with pytest.raises(InputError, match="past the limit of 1 MB"):
        read(make(), megabytes=1)


@pytest.fixture(autouse=True)
def no_training(monkeypatch):
    """The MLP is most of an audit's time, and has its own tests."""
    monkeypatch.setattr(panel, "perceptron", lambda z, labels, seed: panel.probe(z, labels))


def command(path, *options):
    (app := typer.Typer()).command()(audit_file)
    return CliRunner().invoke(app, [str(path), "--private", "group", *map(str, options)], catch_exceptions=False).stdout


def test_the_verdict_on_a_planted_leak_and_on_none(tmp_path):
    rng, group = np.random.default_rng(0), np.arange(200) // 100  # sorted, so that the index would give it away
    frame = pd.DataFrame(rng.normal(size=(200, 3))).add_prefix("e").assign(group=group, task=np.arange(200) % 2)
    frame.to_csv(tmp_path / "none.csv")
    printed = command(tmp_path / "none.csv", "--main", "task")
    assert printed.startswith("Too few") and "3 column(s): e0, e1, e2" in printed and "an index or id" in printed
    frame.assign(e1=frame.e1 + 6 * group).to_csv(tmp_path / "leak.csv")
    found = json.loads(command(tmp_path / "leak.csv", "--main", "task", "--json", "--plot", tmp_path / "new" / "a.png"))
    assert found["interval"][0] <= found["risk"] <= found["interval"][1] and found["risk"] > 0.45
    assert abs(found["floor"]) < 0.2 and found["rows"] == 200 and found["columns"] == ["e0", "e1", "e2"]
    assert found["verdict"] == "The embeddings reveal 'group', more than 'task' alone does."
    assert np.asarray(Image.open(tmp_path / "new" / "a.png")).std() > 10


def test_subjects_keep_a_known_face_from_passing_for_a_leak(tmp_path):
    person = np.arange(400) // 8
    rng = np.random.default_rng(0)
    faces = rng.normal(size=(50, 40))[person] + rng.normal(0, 0.01, (400, 40))
    np.savez(tmp_path / "a.npz", e=faces, group=person % 2, who=person)
    assert json.loads(command(tmp_path / "a.npz", "--json"))["risk"] > 0.4
    assert command(tmp_path / "a.npz", "--subjects", "who").startswith("Too few rows")


@pytest.mark.parametrize(
    ("frame", "options", "cause"),
    [
        (FRAME.assign(group=["Same", " same"] * 20), [], "at least two classes"),
        (changed("group", "rare"), [], "'rare' has 1 row"),
        (FRAME, ["--plot", "a.csv"], "--plot needs"),
        (FRAME, ["--main", "Group"], "Name different columns"),
        (FRAME, ["--columns", "f*"], "matches nothing"),
    ],
)
def test_what_cannot_be_audited(tmp_path, frame, options, cause):
    frame.to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match=cause):
        command(tmp_path / "a.csv", *options)


def test_a_windows_byte_far_down_or_in_a_joined_file_is_read(read):
    plain = FRAME.assign(group="a").to_csv(index=False)
    assert read(((plain * 60) + CSV).encode("cp1252")).private[-1] == "é"
    assert set(read(CSV.encode() + CSV.encode("cp1252")).private) == {"a b", "é"}


def test_missing_replaces_the_marks(read):
    text = FRAME.assign(group=["NA", "none"] * 20).to_csv()
    assert set(read(text, missing=[""]).private) == {"na", "none"}
    with pytest.raises(InputError, match=r"line 3.*'none'"):
        read(text, missing=["None"])
    with pytest.raises(InputError, match="line 4: column 'e1' has a missing value"):
        read(changed("e1", -999).to_csv(), missing=["-999"])


def test_a_label_may_look_like_a_vector_and_a_field_may_be_nested(read):
    assert set(read(FRAME.assign(group=["(20, 30]", "[30, 40)"] * 20).to_csv()).private) == {"(20, 30]", "[30, 40)"}
    text = "\n".join(json.dumps({"values": v, "meta": {"group": g}}) for v, g in zip(X.tolist(), GROUP, strict=True))
    assert read(text, "meta.group", None).private.tolist() == GROUP.tolist()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


LABELS = FRAME[["group", "task"]].assign(id=[f"p{n}" for n in range(ROWS)])
BARE = FRAME[["e0", "e1", "e2"]]
ALONE = {
    "npy": npy(X),
    "safetensors": save({"e": X, "input_ids": np.ones((ROWS, 9), int)}),
    "no header": BARE.to_csv(sep="\t", header=False, index=False),
    "no header, spaces": BARE.to_csv(sep=" ", header=False, index=False),
    "no header, decimal commas": BARE.to_csv(sep=";", decimal=",", header=False, index=False),
    "decimal commas": "Embeddings\n" + BARE.to_csv(sep=";", decimal=",", index=False),
    "lists": "\n".join(map(str, X.tolist())),
}


@pytest.mark.parametrize("form", ALONE)
def test_labels_from_a_second_file_in_order(read, tmp_path, form):
    LABELS.to_csv(labels := tmp_path / "labels.csv", index=False)
    found = read(ALONE[form], labels=labels)
    np.testing.assert_array_equal(found.x, X)
    assert found.private.tolist() == GROUP.tolist() and isinstance(found.x, np.memmap) == (form == "npy")
    LABELS[1:].to_csv(labels, index=False)
    with pytest.raises(InputError, match="39 of 'group' for 40 rows"):
        read(ALONE[form], labels=labels)


def test_labels_matched_by_a_key(read, tmp_path):
    text, labels = BARE.assign(id=LABELS.id).to_csv(index=False), tmp_path / "labels.csv"
    pd.concat([LABELS[::-1], LABELS[:2], LABELS[:1].assign(id="other", group=None)]).to_csv(labels, index=False)
    assert read(text, labels=labels, key="id").private.tolist() == GROUP.tolist()
    for frame, key, cause in [
        (LABELS[::-1], None, "Match them with --key 'id'"),
        (LABELS[1:], "id", "line 2: the id 'p0' is not in"),
        (pd.concat([LABELS, LABELS[:1].assign(group="c")]), "id", "line 42: the id 'p0' comes again"),
    ]:
        frame.to_csv(labels, index=False)
        with pytest.raises(InputError, match=cause):
            read(text, labels=labels, key=key)


def test_a_npy_file_has_no_size_limit_and_is_not_unpickled(read, tmp_path):
    np.save(labels := tmp_path / "y.npy", GROUP)
    assert read(npy(np.zeros((ROWS, 4000))), main=None, labels=labels, megabytes=1).private.tolist() == GROUP.tolist()
    with pytest.raises(InputError, match="pickled"):
        read(npy(X.astype(object)), main=None, labels=labels)


def test_several_private_columns(tmp_path):
    FRAME.assign(e0=FRAME.e0 + 9 * TASK, group=TASK).to_csv(path := tmp_path / "a.csv")
    FRAME.assign(age=GROUP)[["age"]].to_csv(labels := tmp_path / "b.csv", index=False)
    options = ["--private", "age,task", "--labels", labels, "--json", "--plot", tmp_path / "a.svg"]
    found = json.loads(command(path, *options))["attributes"]
    assert {name: each["outcome"] for name, each in found.items()} == {
        "group": "leak",
        "age": "too few rows",
        "task": "leak",
    }
    assert found["age"]["classes"] == {"a b": 20, "é": 20} and found["task"]["class_risks"]["1"]["recall"] == 1
    assert "age: too few rows" in (tmp_path / "a.svg").read_text()
