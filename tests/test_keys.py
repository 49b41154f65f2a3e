import pytest
import torch
from torch import nn

import privtune as pt
from privtune.models import mlp


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.unused = nn.Linear(4, 2), nn.Linear(3, 4), nn.Linear(9, 9)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize(
    ("select", "names"),
    [
        ("last", ["6.weight"]),
        ("norm", ["1.weight", "1.bias", "4.weight", "4.bias"]),
        ("3", ["3.weight", "3.bias"]),
        (["[03].bias", "last", "0.bias"], ["0.bias", "3.bias", "6.weight"]),
    ],
)
def test_selectors(select, names):
    assert list(pt.KeyParameters(mlp(3, 5), select).layers) == names


def test_last_is_the_layer_that_runs_last():
    assert list(pt.KeyParameters(HeadFirst(), "last").layers) == ["head.weight", "head.bias"]


@pytest.mark.parametrize("joined", [lambda a, b: (a, b), lambda a, b: {"other": b, "logits": a}])
def test_last_leads_to_the_output_that_is_scored(joined):
    class TwoHeads(HeadFirst):
        def forward(self, x):
            return joined(super().forward(x), self.unused(x))

    assert list(pt.KeyParameters(TwoHeads(), "last").layers) == ["head.weight", "head.bias"]


def test_last_takes_all_of_a_parametrised_layer():
    model = nn.Sequential(nn.Linear(3, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)))
    assert len(pt.KeyParameters(model, "last")) == 2 + 2 + 8


def test_a_tied_parameter_counts_once_under_either_name():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    keys = pt.KeyParameters(model, "1.weight")
    assert len(keys) == 9
    assert keys.apply(torch.ones(9))[0].weight.eq(1).all()


def test_apply_gives_a_new_model_and_leaves_the_original():
    model = mlp(3, 5)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    keys = pt.KeyParameters(model, "norm")
    theta = torch.arange(20.0)
    tuned = keys.apply(theta)
    keys.vector().zero_()
    assert torch.equal(keys.vector(tuned), theta)
    assert torch.equal(keys.vector(), keys.vector(model))
    assert model.training and not tuned.training
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("select", ["haed*", ["head", "nothing"], "norm"])
def test_a_selector_that_matches_nothing_lists_the_names(select):
    with pytest.raises(pt.InputError, match=r"matches no parameter.*head\.weight"):
        pt.KeyParameters(HeadFirst(), select)


def test_theta_of_the_wrong_size():
    with pytest.raises(pt.InputError, match=r"shape \[5\]"):
        pt.KeyParameters(mlp(3, 5)).apply(torch.zeros(6))
