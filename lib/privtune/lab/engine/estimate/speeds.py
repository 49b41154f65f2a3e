"""Time a few steps of each kind of work, at the sizes asked for and on random inputs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

import privtune as pt
from privtune.devices import worthwhile
from privtune.lab.steps.bench import new_network
from privtune.leakage.recipes import Recipe
from privtune.leakage.training import Schedule, train, trained_head
from privtune.models import TextCNN, fit, mlp, predict, resnet26

RECIPE = Recipe(65, "cross-entropy", "Adam", 1e-4)  # the middle of Table 1's batch sizes


@dataclass(frozen=True)
class Speed:
    """A network's seconds a row to train and to predict, and the bytes of its weights and of a row's activations."""

    train: float
    predict: float
    weights: int
    activations: int


def per_step(work: Callable[[int], object]) -> float:
    """The seconds that one more step adds to `work(steps)`, which leaves its set-up out."""

    def timed(steps: int) -> float:
        started = time.perf_counter()
        work(steps)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - started

    if (first := timed(1)) > 5:  # so slow that the set-up does not matter
        return first
    steps = 3
    while (longer := timed(3 * steps)) < 0.3:
        steps *= 3
    return max(longer - timed(steps), longer / 10) / (2 * steps)


@cache
def tabular(inputs: int, width: int, batch: int, device: torch.device) -> Speed:
    return _fitted(mlp(inputs, width).to(device), torch.randn(batch, inputs))


@cache
def text(words: int, length: int, width: int, filters: int, device: torch.device) -> Speed:
    return _fitted(TextCNN(words, width, filters).to(device), torch.randint(words, (64, length)))


@cache
def resnet(width: int, batch: int, device: torch.device) -> Speed:
    model = resnet26(width).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return _fitted(model, _images(batch, 32))


@cache
def resnet50(pixels: int, device: torch.device) -> Speed:
    import torchvision

    batch = 64 if device.type == "cuda" else 4
    return _fitted(torchvision.models.resnet50().to(device), torch.randn(batch, 3, pixels, pixels))


@cache
def face(body: str, width: int, pixels: int, hidden: int, device: torch.device) -> tuple[Speed, int]:
    """A face network's speed, and the width of its embedding."""
    setup = {"body": body, "width": width, "pixels": pixels, "hidden": hidden}
    network, images = new_network(setup, "Linear", 2, device), _images(RECIPE.batch_size, pixels + 4).to(device)

    def steps(count: int) -> None:
        rows = images.repeat(count, 1, 1, 1)
        train(network, rows, _labels(len(rows)).to(device), RECIPE, 1, Schedule(), 0)

    embedding = per_step(lambda count: network.embed(images.repeat(count, 1, 1, 1)))
    speed = Speed(per_step(steps) / len(images), embedding / len(images), *_bytes(network, images[:2]))
    return speed, network.embed(images[:2]).shape[1]


@cache
def adversary(inputs: int, hidden: int, device: torch.device) -> float:
    """Seconds a row and epoch."""
    x = torch.randn(10 * RECIPE.batch_size, inputs, device=worthwhile(device, inputs * hidden))
    return per_step(lambda epochs: trained_head(x, _labels(len(x)), RECIPE, epochs, hidden, 0, balanced=True)) / len(x)


@cache
def audit(rows: int, width: int) -> float:
    """Seconds for one audit. Past 6,000 rows of 512 it is taken to grow in proportion."""
    x = np.random.default_rng(0).normal(size=(min(rows, 6000), min(width, 512)))
    started = time.perf_counter()
    pt.audit(x, np.arange(len(x)) % 5)
    return (time.perf_counter() - started) * rows * width / x.size


@cache
def last_layer_search(
    inputs: int, width: int, rows: int, batch: int, queries: int, device: torch.device, fair: bool = False
) -> float:
    """Seconds for one whole search, with the two holders that then measure it."""
    model, x, y = mlp(inputs, width).to(device), torch.randn(rows, inputs), _labels(rows)
    metric, weights = (["accuracy", "demographic_parity"], (1, 1)) if fair else ("accuracy", None)

    def searches(count: int) -> None:
        for _ in range(count):
            keys = pt.KeyParameters(model, "last")
            holder = pt.DataHolder(keys, x, y, metric=metric, groups=y, budget=queries)
            theta = pt.tune(pt.PPS(keys, batch_size=batch, weights=weights), holder).theta
            for _ in range(2):
                pt.DataHolder(keys, x, y)(theta[None])

    return per_step(searches)


def _fitted(model: nn.Module, x: Tensor) -> Speed:
    optimizer, y = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9), _labels(len(x))
    training = per_step(lambda steps: fit(model.train(), x, y, optimizer, epochs=steps, batch_size=len(x)))
    x = x.to(next(model.parameters()).device)
    predicting = per_step(lambda steps: [predict(model, x, len(x)) for _ in range(steps)])  # with batch statistics
    return Speed(training / len(x), predicting / len(x), *_bytes(model, x[:2]))


@torch.no_grad()
def _bytes(model: nn.Module, x: Tensor) -> tuple[int, int]:
    sizes: list[int] = []
    for module in model.modules():
        if not list(module.children()):
            module.register_forward_hook(lambda _, __, output: sizes.append(output.nbytes))
    model.eval()(x)
    return sum(parameter.nbytes for parameter in model.parameters()), sum(sizes) // len(x)


def _images(rows: int, pixels: int) -> Tensor:
    return torch.randint(256, (rows, pixels, pixels, 3), dtype=torch.uint8).permute(0, 3, 1, 2)


def _labels(rows: int) -> Tensor:
    return torch.arange(rows) % 2
