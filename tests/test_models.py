import json

import pytest
import torch
import torchvision
from torch import nn

import privtune as pt
from conftest import ROOT
from privtune.data.vocabulary import token_count
from privtune.lab.steps.adult import WIDTH
from privtune.models import TextCNN, fit, flip_and_shift, mlp, resnet26


def sizes(number, profile):
    """A notebook's sizes and their groups, from running its imports and its cells of sizes."""
    notebook = json.loads(next((ROOT / "notebooks").glob(f"{number}_*.ipynb")).read_bytes())
    names = {"profile": profile, "data": None, "seed": 0, "device": "cpu", "runner": {}}
    for source in ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"):
        if any(mark in source for mark in ("= Lab(", "Sizes):", "= lab.sizes(")):
            exec(source, names)
    groups = [name for name in ("setup", "faces", "effort") if hasattr(names["size"], name)]
    return dict(names["size"]) | {name: getattr(names["size"], name) for name in groups}


def test_the_paper_profile_has_the_papers_sizes():
    cifar = sizes("05", "paper")
    model = resnet26(cifar["width"])
    assert len(pt.KeyParameters(model, "norm")) == 8064
    assert sum(isinstance(m, nn.Linear) or getattr(m, "kernel_size", 0) == (3, 3) for m in model.modules()) == 26
    assert (cifar["queries"], cifar["slow_queries"]) == (1000, 3000)
    assert (cifar["support"], cifar["holdout"], len(cifar["duel"])) == (5000, 5000, 15)
    assert len(pt.KeyParameters(mlp(66, WIDTH), "last")) == 80
    assert (sizes("03", "paper")["runs"], sizes("06", "paper")["visda"]["queries"]) == (100, 4000)


def paper_network(name):
    if name == "adult":
        return mlp(66, WIDTH), "last", torch.randn(4, 66)
    if name == "amazon":
        shape = sizes("04", "paper")
        model = TextCNN(token_count(shape["words"]), shape["width"], shape["filters"])
        return model, "embedding", torch.randint(shape["words"], (4, shape["length"]))
    if name == "cifar":
        return resnet26(sizes("05", "paper")["width"]), "norm", torch.randint(256, (4, 3, 32, 32))
    pixels = sizes("06", "paper")["visda"]["pixels"]
    return torchvision.models.resnet50(num_classes=12), "norm", torch.randn(2, 3, pixels, pixels)


@pytest.mark.parametrize("name", ["adult", "amazon", "cifar", "visda"])
def test_each_network_of_the_paper_profile_takes_a_step(name):
    model, select, x = paper_network(name)
    y, untrained = torch.arange(len(x)) % 2, pt.KeyParameters(model, select).vector()
    fit(model, x, y, torch.optim.SGD(model.parameters(), 1e-3), epochs=1, batch_size=4)
    keys = pt.KeyParameters(model, select)
    statistics = len(x) if select == "norm" else None
    holder = pt.DataHolder(keys, x, y, metric=lambda out, _: out.mean(), digits=None, batch_stats=statistics, budget=2)
    run = pt.tune(pt.LCPS(keys), holder)
    assert not torch.equal(untrained, keys.vector()) and not torch.equal(keys.vector(), run.theta)


def test_padding_is_not_a_word():
    model, tokens = TextCNN(10, 4, 3).eval(), torch.tensor([[3, 4, 5, 0, 0, 0]])
    before = model(tokens)
    model.embedding.weight.data[0] += 5
    assert torch.equal(model(tokens), before)


def test_augmentation_mirrors_and_shifts_each_image_by_itself():
    images = torch.zeros(400, 3, 9, 9, dtype=torch.uint8)
    images[:, :, 4, 2] = 1
    places = {tuple(image[0].nonzero()[0].tolist()) for image in flip_and_shift(images, shift=1)}
    assert places == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, 5, 6, 7)}
