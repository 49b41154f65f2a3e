"""Every form of the same rows gives the same answer, and what cannot be read says why."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler

import privtune as pt
from privtune.models import predict, seeded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = 21


def scores(keys, *data, metric="neg_log_loss", **options):
    holder = pt.DataHolder(keys, *data, metric=metric, digits=None, **options)
    return holder(pt.PPS(keys, batch_size=4).ask())


@pytest.fixture(scope="module")
def text():
    """A small DistilBERT, and padded tokens with their labels."""
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"vocab_size": 30, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "initializer_range": 0.5}
    with seeded(0):
        model = DistilBertForSequenceClassification(DistilBertConfig(id2label={0: "POOR", 1: "GOOD"}, **sizes))
        model.config.label2id = {"POOR": 0, "GOOD": 1}
        mask = (torch.arange(6) < torch.randint(2, 7, (ROWS, 1))).long()
        return pt.KeyParameters(model), torch.randint(1, 30, (ROWS, 6)) * mask, mask, torch.randint(2, (ROWS,))


def padded(items):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([i["label"] for i in items])}


def forms(ids, mask, y):
    from datasets import Dataset
    from transformers import BatchEncoding

    columns = {"input_ids": ids, "attention_mask": mask}
    lists = {name: column.tolist() for name, column in columns.items()}
    table = Dataset.from_dict(lists | {"text": ["a review"] * ROWS, "label": y.tolist()})
    ragged = [{"input_ids": row[row > 0].tolist(), "label": int(label)} for row, label in zip(ids, y, strict=True)]
    return {
        "dict": (columns, y),
        "dict with labels": (columns | {"labels": y},),
        "named labels": (columns | {"stars": y}, "stars"),
        "the model's class names": (columns, ["good" if label else "poor" for label in y]),
        "BatchEncoding of lists": (BatchEncoding(lists), y.tolist()),
        "tuple": ((ids, mask), y),
        "TensorDataset": (TensorDataset(ids, mask, y),),
        "DataLoader": (DataLoader(TensorDataset(ids, mask, y), batch_size=4, drop_last=True),),
        "Hugging Face Dataset": (table,),
        "Hugging Face Dataset of tensors": (table.with_format("torch"),),
        "DataLoader that pads": (DataLoader(ragged, batch_size=5, collate_fn=padded),),
    }


def test_every_form_of_tokens_scores_like_a_plain_loop(text):
    keys, ids, mask, y = text
    with torch.no_grad():
        losses = [keys.apply(theta)(ids, mask, labels=y).loss for theta in pt.PPS(keys, batch_size=4).ask()]
    for name, data in forms(ids, mask, y).items():
        torch.testing.assert_close(scores(keys, *data).float(), -torch.stack(losses), msg=name)


def test_the_baselines_and_directions_take_every_form(text):
    keys, ids, mask, y = text

    def blanked(batch):
        return (batch[0] // 2, batch[1]) if isinstance(batch, tuple) else batch | {"input_ids": batch["input_ids"] // 2}

    def results(data):
        direction = pt.learn_directions(keys, *data, shifts=[blanked])[0]
        return torch.stack([pt.baselines.opt(keys, *data, epochs=2), pt.baselines.tent(keys, data[0]), direction])

    given = forms(ids, mask, y)
    expected = results(given["dict"])
    assert not torch.isclose(expected[:2], keys.vector()).all(dim=1).any()
    for name in ("tuple", "Hugging Face Dataset", "DataLoader that pads"):
        torch.testing.assert_close(results(given[name]), expected, msg=name)


def test_tokens_that_cannot_be_read(text):
    from datasets import DatasetDict

    keys, ids, mask, y = text
    for data, message in [
        (({"input_ids": [[1, 2], [3]]}, [0, 1]), "Pad them"),
        ((["a review", "another"], [0, 1]), "Tokenise"),
        (({"text": ["a review"]}, [0]), "Tokenise"),
        (({"input_ids": ids, "attention_mask": mask[:5]}, y), r"\[21, 5\] rows"),
        (({"input_ids": ids}, "stars"), "no column 'stars'"),
        (({"input_ids": ids},), "Labels are missing"),
        ((ids, ["yes", "no", "no"] * 7), "the model's classes are"),
        ((torch.cat([ids, ids + 30]), torch.cat([y, y])), "model failed on inputs such as int64"),
        ((DatasetDict(test=forms(ids, mask, y)["Hugging Face Dataset"][0]),), "several splits"),
    ]:
        for use in (scores, pt.baselines.opt):
            with pytest.raises(pt.InputError, match=message):
                use(keys, *data)


@pytest.fixture
def table():
    return pt.KeyParameters(nn.Linear(4, 2)), torch.randn(ROWS, 4), torch.arange(ROWS) % 2


def test_rows_in_a_tuple_and_a_third_entry_are_not_more_inputs(table):
    keys, x, y = table
    for data in [(tuple(x), y), (TensorDataset(x, y, torch.arange(ROWS)),), ({"pixels": x, "label": y},)]:
        assert torch.equal(scores(keys, *data), scores(keys, x, y))


def test_a_model_may_take_the_whole_dict_and_a_misspelt_name_is_said(table):
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["a"] + batch["b"])

    keys, x, y = table
    whole = Whole(4, 2)
    whole.load_state_dict(keys.model.state_dict())
    assert torch.equal(scores(pt.KeyParameters(whole), {"a": x, "b": x}, y), scores(keys, 2 * x, y))
    with pytest.warns(UserWarning, match=r"takes no \['maks'\]"):
        scores(keys, {"input": x, "maks": x}, y)


def test_a_shuffling_loader_keeps_each_row_with_its_label_and_group(table):
    keys, x, y = table
    options = {"metric": ["neg_log_loss", "demographic_parity"], "groups": x[:, 0] > 0}
    state, loader = torch.get_rng_state(), DataLoader(TensorDataset(x), batch_size=4, shuffle=True)
    torch.testing.assert_close(scores(keys, loader, y, **options), scores(keys, x, y, **options))
    assert torch.equal(state, torch.get_rng_state())
    some = DataLoader(TensorDataset(x, y), sampler=[9, 2, 5])
    torch.testing.assert_close(scores(keys, some), scores(keys, Subset(TensorDataset(x, y), [9, 2, 5])))
    with pytest.raises(pt.InputError, match="repeats rows"):
        scores(keys, DataLoader(TensorDataset(x, y), sampler=WeightedRandomSampler([1.0] * ROWS, 99)))


@pytest.mark.parametrize(
    "types",
    [["int64"] * 4, ["bool"] * 4, ["bool", "int8", "float32", "float64"], ["Int64", "boolean", "category", "O"]],
)
def test_frames_of_any_numeric_types(table, types):
    keys, x, y = table
    frame = pd.DataFrame((x > 0).long().numpy()).astype(dict(enumerate(types)))
    assert torch.equal(scores(keys, frame, y), scores(keys, (x > 0).float(), y))
    assert torch.equal(scores(keys, frame.assign(income=y.numpy()), "income"), scores(keys, (x > 0).float(), y))
    assert torch.equal(pt.baselines.opt(keys, frame, y, epochs=1), pt.baselines.opt(keys, 1.0 * (x > 0), y, epochs=1))


def test_a_frame_of_tokens_stays_whole_numbers():
    model, tokens = nn.Sequential(nn.EmbeddingBag(9, 3), nn.Linear(3, 2)).eval(), torch.randint(9, (5, 4))
    assert torch.equal(predict(model, pd.DataFrame(tokens.numpy())), model(tokens))


def test_frames_that_would_be_misread(table):
    keys, x, y = table
    frame = pd.DataFrame(x.numpy())
    with pytest.raises(pt.InputError, match=r"Column 'town'.*get_dummies"):
        scores(keys, frame.assign(town="Bath"), y)
    with pytest.raises(pt.InputError, match="Pass the column"):
        scores(keys, frame, y, groups="town")
    with pytest.warns(UserWarning, match="another order"):
        scores(keys, frame, pd.Series(y.numpy())[::-1])


def test_text_labels_are_numbered_by_their_categories_or_else_sorted(table):
    keys, x, y = table
    names = np.array(["no", "yes"])[y]
    assert torch.equal(scores(keys, x, names), scores(keys, x, y))
    assert torch.equal(scores(keys, x, pd.Series(pd.Categorical(names, ["yes", "no"]))), scores(keys, x, 1 - y))
    for labels, message in [(["yes"] * ROWS, "name 1 classes"), (["no", "yes", None] * 7, "missing values")]:
        for use in (scores, pt.baselines.opt):
            with pytest.raises(pt.InputError, match=message):
                use(keys, x, labels)


def test_inputs_of_the_wrong_shape_or_infinite(table):
    keys, x, y = table
    for use in (scores, pt.baselines.opt, lambda keys, x, _: pt.calibrate(keys, x)):
        with pytest.raises(pt.InputError, match=r"failed on inputs such as float32 \[\d+, 3\]"):
            use(keys, x[:, :3], y)
    x[17, 0] = torch.inf
    for data in [(x, y), (TensorDataset(x, y),)]:
        with pytest.warns(UserWarning, match="infinity"):
            scores(keys, *data, metric="accuracy")
    with pytest.raises(pt.InputError, match="gave NaN"):
        pt.baselines.opt(keys, x, y, epochs=1)


def test_changes_after_the_holder_was_built_do_not_matter_or_are_noticed():
    model, x, y = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(ROWS, 4), torch.arange(ROWS) % 2
    keys = pt.KeyParameters(model)
    expected, candidates = scores(keys, x, y), pt.PPS(keys, batch_size=4).ask()
    held, lazy = (pt.DataHolder(keys, *d, metric="neg_log_loss", digits=None) for d in [(x, y), (TensorDataset(x, y),)])
    x.mul_(3), y.zero_(), model[0].weight.data.zero_()
    held.finalize(keys.vector())
    keys.model[0].bias.data += 1
    assert torch.equal(held(candidates), expected)
    with pytest.warns(UserWarning, match="have changed"):
        lazy(candidates)
    with pytest.raises(pt.InputError, match=r"0\.bias of keys\.model has changed"):
        held.finalize(keys.vector())


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_rows_sorted_by_class_get_a_warning_under_batch_statistics(classes):
    keys = pt.KeyParameters(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, classes)))
    x, y = torch.randn(400, 3), torch.randint(classes, (400,))
    pt.DataHolder(keys, x, y, batch_stats=10)
    pt.DataHolder(keys, x, y.sort().values)
    with pytest.warns(UserWarning, match="sorted by class"):
        pt.DataHolder(keys, x, y.sort().values, batch_stats=10)


def test_work_on_the_cpu_never_starts_cuda(table, monkeypatch):
    def refuse():
        raise AssertionError("CUDA was started")

    keys, x, y = table
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "_lazy_init", refuse)
    theta = pt.baselines.opt(keys, DataLoader(TensorDataset(x, y), shuffle=True), epochs=1)
    assert pt.DataHolder(keys, x, y)(theta[None]).shape == (1,)
    assert pt.calibrate(keys, x)["sigma"] > 0
