import csv
import gzip
import io
import json
import sqlite3
from contextlib import closing

import pytest

from privtune import data
from privtune.data import amazon
from privtune.data.vocabulary import encode, vocabulary
from privtune.errors import InputError

REVIEWS = [
    (5, "Keeps time,<br />looks &quot;great&quot;"),
    (1, '"Waterproof, it said'),
    (3, ""),
    (2, "keeps time; looks great!"),
    (4, "Café strap: didn't fit"),
]


def table(delimiter=",", top=""):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("review_headline", "star_rating", "review_body"), *(("Five Stars", *review) for review in REVIEWS)]
    )
    return top + text.getvalue()


BLOCKS = "".join(
    f"product/title: A\nreview/score: {r}.0\nreview/summary: Five\nreview/text: {t}\n\n" for r, t in REVIEWS
)
FORMS = {
    "2013.txt": BLOCKS.encode(),
    "2013.txt.gz": gzip.compress(BLOCKS.encode()),
    "2014.json": "\n".join(
        json.dumps({"overall": r + 0.0} | ({"reviewText": t} if t else {})) for r, t in REVIEWS
    ).encode(),
    "2023.jsonl": "\n\n".join(json.dumps({"rating": r, "title": "Five", "text": t}) for r, t in REVIEWS).encode(),
    "2015.tsv": ("id\tstar_rating\treview_body\n" + "".join(f"1\t{r}\t{t}\n" for r, t in REVIEWS)).encode(),
    "two columns.tsv": ("star_rating\treview_body\n" + "".join(f"{r}\t{t}\n" for r, t in REVIEWS)).encode(),
    "spreadsheet.tsv": table("\t").replace("Café strap:", '"Café\nstrap:').replace("fit", 'fit"').encode("utf-16"),
    "decomposed accents.csv": table().replace("é", "e\N{COMBINING ACUTE ACCENT}").encode(),
    "plain.csv": table().encode(),
    "windows.csv": table(";", "My reviews\n\n").encode("cp1252"),
}


def read(folder, form, content, **options):
    (folder / "amazon").mkdir(exist_ok=True)
    for name in ("Electronics", "Watches"):
        (folder / "amazon" / f"{name}_{form}").write_bytes(content)
    return data.load("amazon", folder, **options)["watches"]


def assert_is_the_sample(watches):
    assert watches.x == ["keeps time looks great", "waterproof it said", "café strap didn't fit"]
    assert watches.y.tolist() == [4, 0, 3]


@pytest.mark.parametrize("form", FORMS)
def test_forms_read_alike(tmp_path, form):
    assert_is_the_sample(read(tmp_path, form, FORMS[form]))


def test_sqlite(tmp_path):
    with closing(sqlite3.connect(tmp_path / "made.db")) as database, database:
        database.execute("CREATE TABLE Review (star_rating, review_body)")
        database.executemany("INSERT INTO Review VALUES (?, ?)", REVIEWS)
    assert_is_the_sample(read(tmp_path, "2015.db", (tmp_path / "made.db").read_bytes()))


def test_a_limit_stops_the_reading(tmp_path):
    cut = gzip.compress((BLOCKS * 5000).encode())[:-200]
    assert len(read(tmp_path, "2013.txt.gz", cut, rows=2).x) == 2
    with pytest.raises(InputError, match="cut short"):
        data.load("amazon", tmp_path)


@pytest.mark.parametrize(
    ("form", "content", "message"),
    [
        ("a.csv", b"star_rating,review_body\n5,fine\nsix,fine too\n", "line 3: the rating is 'six'"),
        ("a.csv", b"star_rating,review_body\n5,fine, really\n", "line 2: 3 values under 2"),
        ("a.csv", b'star_rating,review_body\n5,"open quote\n4,fine\n', "line 2.*quote"),
        ("a.csv", b"stars,words\n5,fine\n", "needs the fields"),
        ("a.json", b'{"overall": 5, "reviewText": "a"}\n{"overall": 4, "revi', "line 2: not a whole JSON"),
        ("a.db", b"not a database" * 20, "no table Review"),
    ],
)
def test_damage_is_named(tmp_path, form, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, form, content)


def test_two_files_of_a_category_are_not_chosen_between(tmp_path):
    read(tmp_path, "plain.csv", FORMS["plain.csv"])
    with pytest.raises(InputError, match="Keep one"):
        read(tmp_path, "2013.txt", FORMS["2013.txt"])


def test_the_good_vocabulary_has_the_planted_words_and_the_bad_one_few():
    source = amazon.stand_in()["electronics"]
    good, bad = (sum(w.startswith("cue") for w in vocabulary(source, 20, kind)) for kind in ("good", "bad"))
    assert good == 20 and bad < 8


def test_encoding_pads_cuts_and_marks_unknown_words():
    assert encode(["b zzz", "a a b b"], ["a", "b"], 3).tolist() == [[3, 1, 0], [2, 2, 3]]
