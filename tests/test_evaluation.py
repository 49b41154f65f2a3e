"""The holder's tuned path, against a plain load-and-forward loop."""

import copy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import privtune as pt
from privtune.models import TextCNN, mlp, resnet26, seeded


def signature(outputs, labels):
    """A smooth metric that notices a change to any output of any row."""
    return (outputs.double().flatten() * torch.linspace(1, 2, outputs.numel(), device=outputs.device)).mean()


@torch.no_grad()
def plain_scores(keys, candidates, x, batch_stats=None):
    scores = []
    for theta in candidates:
        model = keys.apply(theta)
        for layer in model.modules():
            if batch_stats and isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.train()
        outputs = [model(part.clone()) for part in x.split(batch_stats or len(x))]
        scores.append(signature(torch.cat([o["logits"] if isinstance(o, dict) else o for o in outputs]), None))
    return torch.stack(scores)


def assert_like_plain(keys, x, layers, **options):
    """Walk as a search would, varying one of `layers` (None: all) in each call and then moving it."""
    original = x.clone()
    holder = pt.DataHolder(keys, x, torch.zeros(len(x)), metric=signature, digits=None, **options)
    theta, parts = keys.vector(), list(keys.layers.values())
    for turn, layer in enumerate(layers):
        part = slice(None) if layer is None else parts[layer % len(parts)]
        candidates = theta.repeat(1 + (turn + 1) % 3, 1)
        candidates[:, part] += 0.1 * torch.randn_like(candidates[:, part])
        expected = plain_scores(keys, candidates, x, options.get("batch_stats"))
        torch.testing.assert_close(holder(candidates), expected, rtol=1e-3, atol=1e-4)
        theta = candidates[-1]
    assert torch.equal(x, original)
    return holder


class Awkward(nn.Module):
    """Three layers, joined in one of the ways that can trip a tracer or a cache."""

    def __init__(self, way):
        super().__init__()
        self.way, self.gain = way, nn.Parameter(torch.ones(6))
        self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)

    def forward(self, x, scale=None):
        h = self.a(x.mul_(2) if self.way == "overwrites its input" else x)
        if self.way == "branches on data":
            h = h if x.abs().sum() > 0 else -h
        elif self.way == "overwrites a cached value":
            h = h.add_(self.b(h))
        elif self.way == "adds into an alias":
            alias = h
            h += self.b(h)
            h = h * alias
        elif self.way == "uses a layer twice":
            h = self.a(self.b(h))
        elif self.way == "reads a weight early":
            h = h * self.c.weight.sum(dim=0) * self.gain
        elif self.way == "hides a parameter from the tracer":
            h = h * sum(p.sum() for p in self.b.parameters())
        out = self.c(h.relu() if scale is None else h * scale)
        return {"logits": out} if self.way == "returns a dict" else out


WAYS = [
    "overwrites its input",
    "branches on data",
    "overwrites a cached value",
    "adds into an alias",
    "uses a layer twice",
    "reads a weight early",
    "hides a parameter from the tracer",
    "returns a dict",
]


@pytest.mark.parametrize("select", ["last", "b", "c.bias", "*"])
@pytest.mark.parametrize("way", WAYS)
def test_awkward_models(way, select):
    assert_like_plain(pt.KeyParameters(Awkward(way), select), torch.randn(21, 6), [None, 3, 4, 3, 1, 5, 6, None])


@pytest.mark.parametrize("where", ["", "6"])
def test_forward_hooks_still_run(where):
    model = mlp(4, 6)
    model.get_submodule(where).register_forward_hook(lambda module, inputs, output: output.clamp(max=0.1) * 3)
    assert_like_plain(pt.KeyParameters(model, "last"), torch.randn(30, 4), [None, None])


class Borrower(nn.Linear):
    """Reads another layer's weight through a reference that torch does not know of."""

    def forward(self, x):
        return x * self.borrowed[0].weight.sum() if x.sum() < 1e9 else x


def test_a_use_that_the_trace_cannot_see():
    model = nn.Sequential(Borrower(4, 4), nn.Linear(4, 3))
    model[0].borrowed = [model[1]]
    assert_like_plain(pt.KeyParameters(model, "last"), torch.randn(9, 4), [None, None])


class NeedsDefaultLayout(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.conv(x).view(len(x), -1))


@pytest.mark.parametrize(
    ("build", "select", "x"),
    [
        (lambda: nn.Linear(4, 3), "last", torch.randn(9, 4)),
        (lambda: nn.Linear(4, 3), "last", torch.randn(9, 5, 4)),
        (lambda: nn.Linear(4, 3).double(), "weight", torch.randn(9, 4).double()),
        (lambda: nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1)), "last", torch.randn(9, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), "norm", torch.randn(9, 5, 4)),
        (lambda: TextCNN(20, 4, 3), "embedding", torch.randint(20, (9, 7))),
        (lambda: prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5), "last", torch.randn(9, 4)),
        (lambda: torch.jit.script(mlp(4, 3)), "last", torch.randn(9, 4)),
        (NeedsDefaultLayout, "*", torch.randn(9, 3, 4, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Every query will take a whole pass")
def test_other_kinds_of_model(build, select, x):
    assert_like_plain(pt.KeyParameters(build(), select), x, [None, 1, 0, 2])


@pytest.mark.parametrize("batch_stats", [None, 8])
@pytest.mark.parametrize("build", [lambda: resnet26(2), torchvision.models.resnet18])
def test_resnets(build, batch_stats):
    keys = pt.KeyParameters(build(), "norm")
    assert_like_plain(keys, 255 * torch.rand(16, 3, 40, 40), [0, 5, 22, 13, 39], batch_stats=batch_stats)


@given(
    layers=st.lists(st.none() | st.integers(0, 8), min_size=1, max_size=8),
    memory=st.sampled_from([1, 2000, 6000, 10**9]),
    batch_stats=st.sampled_from([None, 10, 16]),
)
def test_any_walk_under_any_memory_cap(layers, memory, batch_stats):
    with seeded(0):
        keys = pt.KeyParameters(mlp(4, 6), "*")
        holder = assert_like_plain(keys, torch.randn(40, 4), layers, memory=memory, batch_stats=batch_stats)
    assert holder._evaluator.cache.used <= memory / 2


def count_rows(layer):
    """Count the rows that pass through `layer`, in any copy of it."""
    seen = []
    layer.register_forward_pre_hook(lambda module, inputs: seen.append(len(inputs[0])))
    return seen


@pytest.mark.filterwarnings("ignore:The scores were flat")
def test_the_frozen_part_runs_once():
    model = mlp(4, 6)
    seen = count_rows(model[0])
    keys = pt.KeyParameters(model, "last")
    holder = pt.DataHolder(keys, torch.randn(50, 4), torch.zeros(50), budget=100)
    seen.clear()
    pt.tune(pt.PPS(keys, batch_size=10), holder)
    assert sum(seen) == 50


@pytest.mark.filterwarnings("ignore:The scores were flat")
def test_an_untraceable_backbone_still_runs_once():
    model = nn.Sequential(Awkward("branches on data"), nn.Linear(3, 2))
    seen = count_rows(model[0].a)
    keys = pt.KeyParameters(model, "last")
    holder = pt.DataHolder(keys, torch.randn(50, 6), torch.zeros(50), budget=40)
    seen.clear()
    pt.tune(pt.PPS(keys, batch_size=10), holder)
    assert sum(seen) == 50


def test_a_late_layer_of_a_torchvision_resnet_does_not_recompute_the_early_ones():
    model = torchvision.models.resnet18()
    early, late = count_rows(model.layer4[0].conv2), count_rows(model.layer4[1].conv2)
    keys = pt.KeyParameters(model, "norm")
    holder = pt.DataHolder(keys, torch.randn(6, 3, 32, 32), torch.zeros(6), batch_stats=6)
    candidates = keys.vector().repeat(4, 1)
    candidates[:, keys.layers["layer4.1.bn1.bias"]] += torch.randn(4, 512)
    early.clear(), late.clear()
    holder(candidates), holder(candidates)
    assert (sum(early), sum(late)) == (6, 2 * 4 * 6)


def test_a_small_cap_makes_small_chunks():
    model = mlp(4, 100)
    seen = count_rows(model[3])
    keys = pt.KeyParameters(model, "0")
    pt.DataHolder(keys, torch.randn(2000, 4), torch.zeros(2000), memory=2**19)(keys.vector()[None])
    assert 8 < max(seen) <= 2**19 // 4 // (100 * 4)


def test_a_copy_of_a_holder_scores_alike():
    keys = pt.KeyParameters(mlp(4, 6), "*")
    holder = pt.DataHolder(keys, torch.randn(20, 4), torch.zeros(20), metric=signature, digits=None)
    candidates = pt.PPS(keys).ask()
    assert torch.equal(copy.deepcopy(holder)(candidates), holder(candidates))


def test_inside_inference_mode():
    model, x = mlp(4, 6), torch.randn(20, 4)
    keys = pt.KeyParameters(copy.deepcopy(model), "*")
    with torch.inference_mode():
        assert_like_plain(keys, x, [None, 2])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_scores_of_the_cpu():
    keys, x, y = pt.KeyParameters(mlp(4, 6), "*"), torch.randn(200, 4), torch.randint(2, (200,))
    candidates = pt.PPS(keys).ask()
    cpu, gpu = (pt.DataHolder(keys, x, y, device=device, batch_stats=50)(candidates) for device in ("cpu", "cuda"))
    torch.testing.assert_close(cpu, gpu, atol=0.011, rtol=0)
