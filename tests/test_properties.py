"""Properties over generated inputs. conftest.py seeds them, so every run draws the same ones."""

import csv
import gzip
import io
import json
import pickle
import tarfile
import tempfile
import zipfile
from decimal import ROUND_HALF_EVEN, Context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pyarrow import parquet
from torch import nn

import privtune as pt
from privtune import data
from privtune.data import adult, cifar10c
from privtune.data.corruptions import CORRUPTIONS
from privtune.leakage.pareto import pareto_front
from privtune.models import seeded
from test_evaluation import assert_like_plain

SEEDS = st.integers(0, 2**16)


def echo(**options):
    """A holder whose exact score for a candidate is the candidate's one value."""
    keys = pt.KeyParameters(nn.Linear(1, 1, bias=False).double())
    return keys, pt.DataHolder(keys, torch.ones(1, 1), [0], metric=lambda outputs, _: outputs.item(), **options)


@given(
    st.integers(0, 60),
    st.lists(st.tuples(st.sampled_from([pt.PPS, pt.RandomSearch]), st.sampled_from([2, 4, 6]), st.integers(0, 30))),
)
def test_searches_that_share_a_holder_spend_what_they_report_and_no_more_than_it_has(budget, turns):
    keys, holder = echo(budget=budget)
    left = budget
    for kind, batch, queries in turns:
        if due := min(left, queries) // batch * batch:
            assert pt.tune(kind(keys, batch_size=batch), holder, queries).history.queries.iloc[-1] == due
        else:
            with pytest.raises(pt.InputError, match="less than one batch"):
                pt.tune(kind(keys, batch_size=batch), holder, queries)
        left -= due
        assert (holder.spent, holder.remaining) == (budget - left, left)


@given(st.lists(st.floats(-1e30, 1e30, allow_subnormal=False), min_size=1, max_size=10), st.integers(1, 12))
def test_rounding_is_decimal_keeps_order_and_settles(values, digits):
    holder, exact = echo(digits=digits)[1], torch.tensor(sorted(values), dtype=torch.float64)[:, None]
    rounded, context = holder(exact), Context(digits, ROUND_HALF_EVEN)
    assert rounded.tolist() == [float(context.create_decimal_from_float(value)) for value in sorted(values)]
    assert rounded.tolist() == sorted(rounded.tolist()) and holder(rounded[:, None]).equal(rounded)


class Skip(nn.Sequential):
    def forward(self, x):
        return x + self[1](self[0](x))


BLOCKS = {
    "convolution": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "in-place": lambda: nn.LeakyReLU(inplace=True),
    "dropout": nn.Dropout,
    "skip": lambda: Skip(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)),
}


@given(
    blocks=st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=6),
    select=st.sampled_from(["last", "norm", "*", "*.bias"]),
    walk=st.lists(st.none() | st.integers(0, 20), min_size=1, max_size=5),
    memory=st.sampled_from([1, 20_000, 10**9]),
    batch_stats=st.sampled_from([None, 4, 12]),
    seed=SEEDS,
)
def test_the_fast_path_equals_the_plain_one_for_any_network(blocks, select, walk, memory, batch_stats, seed):
    with seeded(seed):
        model = nn.Sequential(*(BLOCKS[name]() for name in blocks), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3))
        keys = pt.KeyParameters(model, select)
        assert_like_plain(keys, torch.randn(12, 4, 3, 3), walk, memory=memory, batch_stats=batch_stats)


@given(arrays(np.int64, st.tuples(st.integers(1, 15), st.integers(1, 4)), elements=st.integers(-3, 3)), st.data())
def test_the_front_covers_every_point_whatever_their_order_and_scale(costs, draws):
    marked = pareto_front(costs)
    front, order = costs[marked], draws.draw(st.permutations(range(len(costs))))
    for point, on_front in zip(costs, marked, strict=True):
        as_good = front[(front <= point).all(axis=1)]
        assert len(as_good) and (as_good == point).all() == on_front
    assert pareto_front(np.exp(costs[order])).tolist() == marked[order].tolist()


def load(name, files, **options):
    """The data set as read from a folder that holds `files`."""
    with tempfile.TemporaryDirectory() as root:
        for file, content in files.items():
            (path := Path(root, name, file)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return data.load(name, root, **options)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, each in files.items():
            archive.writestr(name, each)
    return content.getvalue()


def picture(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def as_parquet(columns):
    parquet.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


def noise(seed, count, size):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 3), dtype=np.uint8)


@st.composite
def saved(draw, header, rows, fixed=0):
    """The table in any delimiter, quoting, line ending and encoding, with its columns after `fixed` in any order."""
    order = [*range(fixed), *draw(st.permutations(range(fixed, len(header))))]
    writer = csv.writer(
        text := io.StringIO(),
        delimiter=draw(st.sampled_from(",;\t")),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator=draw(st.sampled_from(["\n", "\r\n"])),
    )
    writer.writerows([row[column] for column in order] for row in [header, *rows])
    return text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))


PERSON = st.fixed_dictionaries(
    {name: st.sampled_from(["?", "Self-emp", "Outlying-US(Guam)", "Trinadad&Tobago"]) for name in adult.COLUMNS}
    | dict.fromkeys(adult.NUMERIC, st.integers(0, 10**6))
    | {"sex": st.sampled_from(["Male", "Female"]), "income": st.sampled_from(adult.CLASSES)}
).map(lambda person: [person[name] for name in adult.COLUMNS])


@given(st.lists(PERSON, min_size=1, max_size=4), st.data())
def test_adult_reads_alike_in_every_form(people, draws):
    official = dict.fromkeys(adult.FILES, "".join(", ".join(map(str, row)) + "\n" for row in people).encode())
    expected = [[v.lower() if isinstance(v, str) else v for v in row[:-1]] for row in people * 2]
    table = draws.draw(saved(adult.COLUMNS, people * 2))
    for files in (official, {"adult.zip": zipped(official)}, {"adult.csv": table}):
        found = load("adult", files)["all"]
        assert found.x.to_numpy().tolist() == expected
        assert found.y.tolist() == [adult.CLASSES.index(row[-1]) for row in people * 2]


WORDS = st.lists(st.sampled_from(["good", "café", "didn't", "strap", "time"]), min_size=1, max_size=5)


@given(st.dictionaries(WORDS.map(" ".join), st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_amazon_reads_alike_in_every_form(stars, draws):
    between = st.sampled_from([" ", ", ", "; ", ' "', '" ', "!<br />"])
    reviews = [(rating, text.replace(" ", draws.draw(between))) for text, rating in stars.items()]
    blocks = "".join(f"review/score: {rating}.0\nreview/text: {text}\n\n" for rating, text in reviews).encode()
    forms = {
        "txt": blocks,
        "txt.gz": gzip.compress(blocks),
        "json": "\n".join(json.dumps({"overall": rating, "reviewText": text}) for rating, text in reviews).encode(),
        "csv": draws.draw(saved(["star_rating", "review_body"], reviews)),
    }
    for ending, content in forms.items():
        found = load("amazon", {f"{name}.{ending}": content for name in ("Electronics", "Watches")})["watches"]
        assert dict(zip(found.x, found.y + 1, strict=True)) == stars


@given(st.lists(st.integers(0, 9), min_size=2, max_size=5), SEEDS, st.data())
def test_cifar10_reads_alike_however_it_is_sharded(labels, seed, draws):
    images, cut = noise(seed, len(labels), 32), draws.draw(st.integers(1, len(labels) - 1))
    parts = {
        "train-00000-of-00002": slice(cut),
        "train-00001-of-00002": slice(cut, None),
        "test-00000-of-00001": slice(None),
    }
    shards = {
        f"{name}.parquet": as_parquet(
            {"img": [{"bytes": picture(each)} for each in images[rows]], "label": labels[rows]}
        )
        for name, rows in parts.items()
    }
    batches = {
        f"cifar-10-batches-py/{name}": pickle.dumps(
            {"labels": labels[rows], "data": images[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)}, 4
        )
        for name, rows in zip(("data_batch_1", "data_batch_2", "test_batch"), parts.values(), strict=True)
    }
    count = draws.draw(st.integers(1, len(labels)))
    for files in (shards, batches):
        found = load("cifar10", files, train=count)["train"]
        assert np.array_equal(found.x, images[:count]) and found.y.tolist() == labels[:count]


@given(st.integers(1, 3), SEEDS, st.booleans())
def test_cifar10c_gives_the_last_severity_from_the_folder_or_the_tar(count, seed, packed):
    labels = np.random.default_rng(seed).integers(10, size=5 * count)
    contents = {name: noise(seed + number, 5 * count, 32) for number, name in enumerate(CORRUPTIONS)}
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "elsewhere" if packed else "cifar10c", "CIFAR-10-C")).mkdir(parents=True)
        for name, content in (contents | {"labels": labels}).items():
            np.save(folder / f"{name}.npy", content)
        if packed:
            Path(root, "cifar10c").mkdir()
            with tarfile.open(Path(root, "cifar10c", cifar10c.REMOTE.name), "w") as archive:
                archive.add(folder, folder.name)
        for name, part in data.load("cifar10c", root).parts.items():
            assert np.array_equal(part.x, contents[name][-count:]) and np.array_equal(part.y, labels[-count:])


FACE = {
    "age": ["0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", "more than 70"],
    "gender": ["Male", "Female"],
    "race": ["East Asian", "Indian", "Black", "White", "Middle Eastern", "Latino_Hispanic", "Southeast Asian"],
}


@given(
    st.lists(st.tuples(*(st.integers(0, len(n) - 1) for n in FACE.values())), min_size=1, max_size=4), SEEDS, st.data()
)
def test_fairface_reads_alike_in_every_form(faces, seed, draws):
    images, labels, pictures = noise(seed, len(faces), 4), {}, {}
    expected = dict(zip(FACE, map(list, zip(*faces, strict=True)), strict=True))
    for split in ("train", "val"):
        names = [f"{split}/{number + 1}.jpg" for number in range(len(faces))]
        rows = [[name, *(FACE[a][expected[a][row]] for a in FACE)] for row, name in enumerate(names)]
        labels[f"fairface_label_{split}.csv"] = draws.draw(saved(["file", *FACE], rows))
        pictures |= dict(zip(names, map(picture, images), strict=True))
    table = as_parquet({"image": [{"bytes": picture(each)} for each in images], **expected})
    for files in (
        labels | pictures,
        labels | {"fairface-img-margin025-trainval.zip": zipped(pictures)},
        {f"{split}-00000-of-00001.parquet": table for split in ("train", "validation")},
    ):
        for part in load("fairface", files, size=4).parts.values():
            assert np.array_equal(part.x, images)
            assert {name: values.tolist() for name, values in part.attributes.items()} == expected


@given(st.lists(st.lists(st.sampled_from([-1, 1]), min_size=3, max_size=3), min_size=3, max_size=5), SEEDS, st.data())
def test_celeba_reads_alike_in_every_form(signs, seed, draws):
    images, header = noise(seed, len(signs), 4), ["Male", "Eyeglasses", "Gray_Hair"]
    pictures = {f"img_align_celeba/{number:06}.jpg": picture(each) for number, each in enumerate(images, 1)}
    names, cut = [Path(name).name for name in pictures], draws.draw(st.integers(1, len(signs) - 1))
    rows = [[name, *each] for name, each in zip(names, signs, strict=True)]
    partition = [[name, int(row >= cut)] for row, name in enumerate(names)]

    def spaced(lines):
        return "".join(" ".join(map(str, line)) + "\n" for line in lines).encode()

    official = {
        "list_attr_celeba.txt": spaced([[len(rows)], header, *rows]),
        "list_eval_partition.txt": spaced(partition),
        "img_align_celeba.zip": zipped(pictures),
    }
    tables = {
        "list_attr_celeba.csv": draws.draw(saved(["image_id", *header], rows, fixed=1)),
        "list_eval_partition.csv": draws.draw(saved(["image_id", "partition"], partition, fixed=1)),
    }
    for files in (official, tables | pictures):
        train, validation = load("celeba", files, size=4).parts.values()
        assert np.array_equal(train.x, images[:cut]) and np.array_equal(validation.x, images[cut:])
        for column, name in enumerate(["gender", "eyeglasses", "gray_hair"]):
            found = [*train.attributes[name], *validation.attributes[name]]
            assert found == [int(each[column] > 0) for each in signs]
