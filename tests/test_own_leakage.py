"""Embeddings and defences on a user's own modules and arrays."""

import re

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from torch import nn

import privtune as pt
from conftest import ROOT
from privtune.leakage.defences import ARL, DL, DP, LEACE, Examples, Noisy, Siamese, filtered


class Own(nn.Module):
    """Its activation is no child, works in place, and its head is neither declared nor run last."""

    def __init__(self):
        super().__init__()
        self.head, self.body, self.side = nn.Linear(4, 1), nn.Linear(4, 4), nn.Linear(4, 3)
        self.body.load_state_dict({"weight": torch.eye(4), "bias": torch.full([4], 2.0)})
        self.head.load_state_dict({"weight": torch.tensor([[2.0, 0, 0, 0]]), "bias": torch.tensor([-4.0])})

    def forward(self, values):
        return self.head(self.body(values).relu_()), self.side(values)


def planted(rows=1500):
    main, private, x = torch.randint(2, (rows,)), torch.randint(2, (rows,)), 0.4 * torch.randn(rows, 4)
    x[:, 0] += 4 * main - 2
    x[:, 1] += private - 0.5
    return x, main, private


def leak(embeddings, private):
    """The accuracy of a least-squares adversary, on the half that it was not fitted to."""
    x, half = np.c_[embeddings, np.ones(len(private))], len(private) // 2
    weights = np.linalg.lstsq(x[:half], 2 * private[:half].numpy() - 1, rcond=1e-5)[0]
    return ((x[half:] @ weights > 0) == private[half:].numpy()).mean()


def test_embeddings_are_what_the_forward_pass_computes():
    model, x = Own().train(), 3 * torch.randn(9, 4)
    model.side.eval()
    torch.testing.assert_close(pt.embed(model, x.numpy(), batch_size=4), (x + 2).relu())
    torch.testing.assert_close(pt.embed(model, {"values": x}, "body"), x + 2)
    assert pt.embed(model, x, "body", at="input").equal(x)
    assert model.training and not model.side.training and not model.body._forward_hooks


def test_pooling_skips_the_padding():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding.from_pretrained(torch.arange(9.0)[:, None])

        def forward(self, input_ids, attention_mask):
            return self.words(input_ids)

    ids = torch.tensor([[0, 2, 4], [6, 7, 8]])
    found = [
        pt.embed(Text(), {"input_ids": ids, "attention_mask": ids > 0}, "words", pool=p) for p in ("mean", "first")
    ]
    assert torch.cat(found, dim=1).tolist() == [[3, 2], [7, 6]]
    images = torch.randn(3, 2, 4, 4)
    torch.testing.assert_close(pt.embed(nn.ReLU(), images, "", pool="mean"), images.relu().mean(dim=(2, 3)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"layer": "00"}, "no layer '00'.*'0'"), ({"layer": "1"}, "ran 2 times"), ({"at": "in"}, "at must be")],
)
def test_a_layer_that_means_nothing_is_refused(options, cause):
    with pytest.raises(pt.InputError, match=cause):
        pt.embed(nn.Sequential(nn.Linear(4, 4), shared := nn.ReLU(), nn.Linear(4, 4), shared), planted(5)[0], **options)


@pytest.mark.parametrize(
    "defence",
    [Noisy(), DP(components=1, spread=10), LEACE(), DL(10, 0.3, 100), ARL(rate=0.03, epochs=10)],
    ids=lambda defence: type(defence).__name__,
)
def test_a_defence_hides_a_leak_in_any_module(defence):
    model, (x, main, private), (new_x, new_main, new_private) = Own(), planted(), planted()
    protected = defence.protect(model, pd.DataFrame(x), np.array(["no", "yes"])[main], np.array(["f", "m"])[private])
    assert leak(pt.embed(model, new_x), new_private) > 0.85 and leak(pt.embed(protected, new_x), new_private) < 0.72
    assert ((protected(new_x)[0][:, 0] > 0) == new_main).double().mean() > 0.93


def test_siamese_draws_classes_together_and_leaves_frozen_layers():
    model, (x, main, _) = Own(), planted()
    model.head.requires_grad_(False)
    protected = Siamese(rate=0.03, epochs=10).protect(model, x, main)
    assert pt.embed(protected, x)[main == 1].std(dim=0).sum() < pt.embed(model, x)[main == 1].std(dim=0).sum() / 2
    assert protected.head.weight.equal(model.head.weight)
    with pytest.raises(pt.InputError, match="frozen"):
        Siamese().protect(model.requires_grad_(False), x, main)


@pytest.mark.parametrize(("defence", "other"), [(Noisy(), Noisy(0.01)), (DP(1, 2, spread=3), DP(9, 2)), (LEACE(),) * 2])
def test_a_protected_model_survives_its_state_dict_and_export(defence, other):
    x, _, private = planted(200)
    protected, blank = defence.protect(Own(), x, private=private), other.protect(Own(), 5 * x, private=private.flip(0))
    blank.load_state_dict(safetensors.torch.load(safetensors.torch.save(protected.state_dict())))
    outputs = []
    for model in (protected, blank, torch.export.export(protected, (x,)).module()):
        torch.manual_seed(1)
        outputs.append(model(x)[0])
    assert outputs[0].equal(outputs[1]) and outputs[0].equal(outputs[2])


def test_a_named_layer_is_read_behind_its_filter():
    x, _, private = planted()
    for place in ({"layer": "body"}, {"layer": "head", "at": "input"}):
        assert leak(pt.embed(LEACE().protect(Own(), x, private=private, **place), x, **place), private) < 0.56


def test_a_state_dict_without_the_noises_size_still_loads():
    module = DP(0.5, 2).fit(planted()[0])
    module.load_state_dict({"mean": torch.ones(4), "directions": torch.eye(4, 2)})
    assert module.scale == 2 and module.mean.equal(torch.ones(4))


@pytest.mark.parametrize("names", [["f", "m"], [False, True], [-1, 90210], [0.5, 1.5]])
def test_arrays_with_labels_of_any_type_give_the_tensors_filter(names):
    x, main, private = planted(200)
    expected, labels = LEACE().fit(x, Examples(x, main, private))(x).detach().numpy(), pd.Series(names)[private.numpy()]
    for examples in (labels, labels.astype("category"), Examples(x.numpy(), labels, labels.tolist())):
        np.testing.assert_array_equal(filtered(LEACE().fit(x.double().numpy(), examples), pd.DataFrame(x)), expected)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda x, y: LEACE().fit(x), "needs private labels"),
        (lambda x, y: LEACE().fit(x, x[:, 0]), "in bins"),
        (lambda x, y: LEACE().fit(x, y[1:]), "20 rows but 19"),
        (lambda x, y: DL().fit(x, [None, "a"] * 10), "missing"),
        (lambda x, y: Noisy().fit(x / 0), "NaN or infinity"),
        (lambda x, y: DP(components=0), "components must be"),
        (lambda x, y: filtered(DP().fit(x), x[:, :2]), "inputs such as"),
        (lambda x, y: ARL().protect(Own(), x, y), "needs private labels"),
        (lambda x, y: Siamese().protect(Own(), x, y + 1), "one of its 2 classes"),
    ],
)
def test_bad_input(attempt, cause):
    with pytest.raises(pt.InputError, match=cause):
        attempt(*planted(20)[:2])


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "leakage.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert names["after"].risk < names["report"].risk
