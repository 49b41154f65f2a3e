"""The CIFAR-10 source network, and its adaptation to a corruption."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import privtune as pt
from privtune.data.corruptions import corrupt
from privtune.feedback.metrics import hits
from privtune.lab.handles import DataHandle, Weights
from privtune.models import fit, flip_and_shift, predict, resnet26, seeded


def as_batch(images: np.ndarray) -> Tensor:
    """Images [rows, height, width, 3] as torch wants them, still uint8 and with channels last in memory."""
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def pretrain(data: DataHandle, width: int, rows: int, epochs: int, seed: int, device: torch.device) -> dict[str, Any]:
    """Train ResNet-26 on the first `rows` clean training images, and test it on the clean test images."""
    train, test = data.load()["train"], data.load()["test"]
    with seeded(seed):
        model = resnet26(width).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    x, y = as_batch(train.x[:rows]), train.y[:rows]
    fit(model, x, y, optimizer, epochs=epochs, batch_size=128, seed=seed, anneal=True, augment=flip_and_shift)
    correct = predict(model.eval(), as_batch(test.x)).argmax(dim=1).numpy() == test.y
    return {"accuracy": 100 * correct.mean(), "weights": model.state_dict()}


def adapt(
    data: DataHandle,
    source: Weights | None,
    width: int,
    corruption: str,
    method: str,
    support: int,
    holdout: int,
    batch_stats: int,
    seed: int,
    device: torch.device,
    queries: int = 0,
    metric: str = "accuracy",
    importance: bool = True,
    batch_size: int | None = None,
    watch: Sequence[int] = (),
) -> dict[str, Any]:
    """Adapt the normalisation layers by `method`, from the `source` network or else from random weights.

    Support error is recorded at every tenth of the queries, and holdout error after each number in `watch`.
    """
    with seeded(seed):
        model = resnet26(width)
    keys = pt.KeyParameters((source.load_into(model) if source else model).to(device), "norm")
    (x, y), (holdout_x, holdout_y) = split(data, corruption, support, holdout, seed)
    statistics = None if method == "INI" else batch_stats
    result: dict[str, Any] = {}

    if method in ("INI", "BN"):
        path = {0: pt.baselines.ini(keys)}
    elif method == "Tent":  # as many steps as one pass over the paper's 5,000 images would take
        path = {0: pt.baselines.tent(keys, x, epochs=min(10, max(1, 5000 // support)), seed=seed)}
    elif method == "OPT":
        path = {0: pt.baselines.opt(keys, x, y, epochs=10, batch_stats=True, seed=seed)}
    else:
        search = {
            "LCPS": lambda: pt.LCPS(keys, batch_size=batch_size, seed=seed, importance=importance),
            "PPS": lambda: pt.PPS(keys, batch_size=batch_size or len(keys) // 32 * 2, seed=seed),
            "RS": lambda: pt.RandomSearch(keys, batch_size=batch_size, seed=seed),
        }[method]()
        holder = pt.DataHolder(keys, x, y, metric=metric, budget=queries, batch_stats=batch_stats)
        path = pt.tune(search, holder, checkpoints=[*watch, *(queries * n // 10 for n in range(11))]).snapshots
        result = {"spent": holder.spent, "layer_queries": getattr(search, "queries", None)}
        del holder  # and its cached activations

    observer = pt.DataHolder(keys, x, y, digits=None, batch_stats=statistics)

    def deployed(theta: Tensor) -> Tensor:
        tuned = observer.finalize(theta).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return predict(tuned, holdout_x, batch_size=batch_stats)

    thetas, positions = torch.stack(list(path.values())).unique_consecutive(dim=0, return_inverse=True)
    outputs = deployed(thetas[-1])
    return result | {
        "steps": list(path),
        "support_error": 100 * (1 - observer(thetas)[positions]),
        "watched_error": [100 * (1 - hits(deployed(path[n]), holdout_y).double().mean().item()) for n in watch],
        "correct": hits(outputs, holdout_y),
        "in_top5": hits(outputs, holdout_y, 5),
    }


def split(data: DataHandle, corruption: str, support: int, holdout: int, seed: int) -> list[tuple[Tensor, Tensor]]:
    """Corrupted support and holdout images with their labels, from a pool of twice `holdout` rows.

    The pool's second half is the holdout for every seed, and `seed` draws the support set from the first.
    The pool is the official CIFAR-10-C, or else the last training images of CIFAR-10, corrupted here.
    """
    if not 2 <= support <= holdout:
        raise pt.InputError(f"support must be between 2 and the holdout size, {holdout}, not {support}.")
    part = data.load()[corruption if data.name == "cifar10c" else "train"]
    start = len(part.y) - 2 * holdout
    if start < 0:
        raise pt.InputError(
            f"{data.name} has {len(part.y)} rows, and two halves of {holdout} are needed. Lower holdout."
        )
    chosen = start + np.random.default_rng(seed).permutation(holdout)[:support]
    images = part.x[chosen] if data.name == "cifar10c" else corrupt(part.x[chosen], corruption, seed=seed + 1)
    labels = torch.from_numpy(part.y)
    return [(as_batch(images), labels[chosen]), (_holdout_images(data, corruption, holdout), labels[-holdout:])]


@lru_cache(maxsize=2)
def _holdout_images(data: DataHandle, corruption: str, rows: int) -> Tensor:
    if data.name == "cifar10c":
        return as_batch(data.load()[corruption].x[-rows:])
    return as_batch(corrupt(data.load()["train"].x[-rows:], corruption, seed=0))
