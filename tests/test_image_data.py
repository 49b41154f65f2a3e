import io
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from privtune import data
from privtune.data import cifar10c, visda
from privtune.data.corruptions import CORRUPTIONS, corrupt
from privtune.errors import InputError, MissingData
from privtune.lab.handles import DataHandle
from privtune.lab.steps.cifar import as_batch, split

IMAGES = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)
LABELS = [7 * number % 10 for number in range(20)]


def write_parquet(path, rows):
    def png(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pa.table({"img": [png(image) for image in IMAGES[rows]], "label": LABELS[rows]}), path)


@pytest.fixture
def shards(tmp_path):
    write_parquet(tmp_path / "cifar10" / "train-00000-of-00002.parquet", slice(12))
    write_parquet(tmp_path / "cifar10" / "train-00001-of-00002.parquet", slice(12, 20))
    write_parquet(tmp_path / "cifar10" / "test-00000-of-00001.parquet", slice(20))
    return tmp_path


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_torchvision_folder_reads_like_the_parquet_and_is_never_unpickled(shards, protocol):
    folder = shards / "other" / "cifar10" / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    pixels = IMAGES.transpose(0, 3, 1, 2).reshape(20, -1)
    batch = {"batch_label": "one", "labels": LABELS, "data": pixels, "filenames": [Trap(shards / "sprung")]}
    for name in ("data_batch_1", "test_batch"):
        (folder / name).write_bytes(pickle.dumps(batch, protocol))
    found = data.load("cifar10", shards / "other")
    assert np.array_equal(found["train"].x, IMAGES) and found["train"].y.tolist() == LABELS
    assert found.fingerprint == data.load("cifar10", shards).fingerprint
    assert not (shards / "sprung").exists()


def test_cifar10_names_too_few_rows_a_cut_file_and_a_missing_shard(shards):
    assert len(data.load("cifar10", shards, train=15)["train"].y) == 15
    with pytest.raises(InputError, match="20 train images, and 30 are needed"):
        data.load("cifar10", shards, train=30)
    first = shards / "cifar10" / "train-00000-of-00002.parquet"
    first.write_bytes(first.read_bytes()[:-100])
    with pytest.raises(InputError, match="not a whole parquet"):
        data.load("cifar10", shards)
    first.unlink()
    with pytest.raises(InputError, match="Shard 00000 is missing"):
        data.load("cifar10", shards)


def test_the_real_cifar10(real_data):
    found = data.load("cifar10", real_data("cifar10"), train=5, test=5)
    assert found["train"].y.tolist() == [6, 9, 9, 4, 1] and found["test"].y.tolist() == [3, 8, 8, 0, 6]


@pytest.fixture
def benchmark(tmp_path):
    folder = tmp_path / "cifar10c" / "CIFAR-10-C"
    folder.mkdir(parents=True)
    np.save(folder / "labels.npy", np.array(LABELS, np.uint8))
    for number, name in enumerate([*CORRUPTIONS, "spatter"]):
        np.save(folder / f"{name}.npy", IMAGES + np.uint8(number))
    return folder


def test_cifar10c_maps_severity_5_from_the_folder_or_the_tar(tmp_path, benchmark):
    (tmp_path / "packed" / "cifar10c").mkdir(parents=True)
    with tarfile.open(tmp_path / "packed" / "cifar10c" / cifar10c.REMOTE.name, "w") as archive:
        archive.add(benchmark, "CIFAR-10-C")
    for root in (tmp_path, tmp_path / "packed"):
        found = data.load("cifar10c", root)
        assert list(found.parts) == list(CORRUPTIONS) and isinstance(found["shot_noise"].x, np.memmap)
        assert np.array_equal(found["shot_noise"].x, IMAGES[16:] + 1) and found["fog"].y.tolist() == LABELS[16:]


def test_cifar10c_names_a_bad_or_missing_file(tmp_path, benchmark):
    np.save(benchmark / "fog.npy", np.array([Trap(tmp_path / "sprung")]), allow_pickle=True)
    with pytest.raises(InputError, match=r"fog\.npy"):
        data.load("cifar10c", tmp_path)
    assert not (tmp_path / "sprung").exists()
    (benchmark / "fog.npy").write_bytes((benchmark / "snow.npy").read_bytes()[:-10])
    with pytest.raises(InputError, match=r"fog\.npy.*cut short"):
        data.load("cifar10c", tmp_path)
    (benchmark / "fog.npy").unlink()
    with pytest.raises(MissingData, match=r"Missing fog\.npy"):
        data.load("cifar10c", tmp_path)


def test_support_and_holdout_are_disjoint_and_the_holdout_is_fixed(tmp_path, benchmark):
    official = DataHandle("cifar10c", tmp_path)
    for seed in range(3):
        (support, labels), (holdout, _) = split(official, "gaussian_noise", 2, 2, seed)
        assert holdout.equal(as_batch(IMAGES[18:]))
        assert support[labels.argsort()].equal(as_batch(IMAGES[16:18]))


def test_our_corruptions_are_of_the_last_training_rows():
    handle = DataHandle("cifar10", None, (("train", 60),))
    train = handle.load()["train"]
    (support, _), (holdout, labels) = split(handle, "contrast", 5, 10, seed=0)
    pool = as_batch(corrupt(train.x[40:], "contrast"))
    assert holdout.equal(pool[10:]) and labels.tolist() == train.y[50:].tolist()
    assert all(any(image.equal(each) for each in pool[:10]) for image in support)


def test_the_cifar10c_stand_in_has_every_corruption():
    assert cifar10c.stand_in().summary()["parts"] == dict.fromkeys(CORRUPTIONS, 100)


def test_visda_skips_stray_files_and_names_a_bad_image(tmp_path):
    for part in visda.SPLITS:
        for name in ("bus", "Car", "__MACOSX"):
            (tmp_path / "visda" / part / name).mkdir(parents=True)
            Image.fromarray(IMAGES[0]).convert("L").save(tmp_path / "visda" / part / name / "a.JPG")
            (tmp_path / "visda" / part / name / "._a.jpg").write_text("junk")
        (tmp_path / "visda" / part / "image_list.txt").write_text("junk")
    found = data.load("visda", tmp_path)
    assert found.summary()["classes"] == {"bus": 2, "car": 2}
    images = visda.Images(found["train"], np.arange(2), 28)
    assert images[1][0].shape == (3, 28, 28) and images[1][1] == 1
    found["train"].x[0].write_text("junk")
    with pytest.raises(InputError, match=r"a\.JPG is not a readable image"):
        images[0]


def test_visda_says_where_to_get_it(tmp_path):
    with pytest.raises(MissingData, match=r"train\.tar"):
        data.load("visda", tmp_path)
