"""Gradients against those with oneDNN switched off. The test command also runs this file with its AVX2 code."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

import privtune as pt
from privtune.models import TextCNN, fit, resnet26, seeded
from privtune.models.backward import backward, meets_fault
from privtune.models.gradients import Gradients
from privtune.models.ir_se import ir_se_50
from privtune.models.vgg import vgg16


def images(channels=3, pixels=32, count=16):
    return 255 * torch.rand(count, pixels, pixels, channels).permute(0, 3, 1, 2)


def without_onednn(monkeypatch, work):
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        return work()


def assert_alike(found, expected, tolerance=1e-3):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-9


OURS = {
    **{f"ResNet-26, {width}": lambda width=width: (resnet26(width), images()) for width in (2, 4, 6, 8)},
    **{f"IR-SE-50, {width}": lambda width=width: (ir_se_50(width, 32), images()) for width in (2, 4)},
    **{f"VGG16, {width}": lambda width=width: (vgg16(width), images()) for width in (2, 8)},
    "TextCNN": lambda: (TextCNN(50, 4, 6), torch.randint(50, (16, 20))),
}


@pytest.mark.parametrize("name", OURS)
def test_our_networks_have_the_right_gradients_in_anyones_loop(name, monkeypatch):
    with seeded(0):
        model, x = OURS[name]()
    # One forward pass serves both, so that no ReLU falls on the other side of zero.
    loss = model.to(memory_format=torch.channels_last).eval()(x).square().mean()

    def gradients():
        return torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)

    assert not meets_fault(loss)
    assert_alike(gradients(), without_onednn(monkeypatch, gradients))


def test_the_shortcut_is_a_strided_convolution_under_its_released_name():
    model, x = resnet26(8), images(8, 9)
    expected = functional.conv2d(x, model.state_dict()["stage2.0.downsample.0.weight"], stride=2)
    assert torch.allclose(model.stage2[0].downsample[0](x), expected, atol=1e-3)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 4, 1, 1))

    def forward(self, x):
        return functional.conv2d(x, self.weight, stride=2)


THEIRS = {
    "strided": lambda: nn.Conv2d(4, 8, 1, 2),
    "strided one way": lambda: nn.Conv2d(4, 8, 1, (1, 2)),
    "grouped": lambda: nn.Conv2d(4, 8, 1, 2, groups=2),
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(4, 4, 1, 2), nn.Conv2d(4, 8, 1)),
    "functional": Functional,
}


def users_problem(name):
    with seeded(0):
        model = nn.Sequential(THEIRS[name](), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
        return model, images(4, count=32) / 255, torch.arange(32) % 2


@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.parametrize("way", ["fit", "opt", "gradients"])
def test_a_users_narrow_convolution_trains_as_without_onednn(name, way, monkeypatch):
    def trained():
        model, x, y = users_problem(name)
        assert meets_fault(model(x).sum())
        if way == "opt":
            return [pt.baselines.opt(pt.KeyParameters(model, "*"), x, y, epochs=2)]
        if way == "fit":
            fit(model, x, y, torch.optim.SGD(model.parameters(), 0.1), epochs=2, batch_size=32)
        else:
            Gradients(lambda x: functional.cross_entropy(model(x), y), model.parameters())(x)
        return [parameter.grad for parameter in model.parameters()]

    assert_alike(trained(), without_onednn(monkeypatch, trained))
    assert torch.backends.mkldnn.enabled


def test_onednn_stays_on_for_wide_or_frozen_convolutions_and_after_an_error():
    assert not meets_fault(torchvision.models.resnet18()(images(count=2)).sum())
    model, x, _ = users_problem("strided")
    with pytest.raises(RuntimeError, match="scalar"):
        backward(model(x))
    assert torch.backends.mkldnn.enabled
    model[0].requires_grad_(False)
    assert not meets_fault(model(x.requires_grad_()).sum())
