"""The CIFAR-10 source network, and its adaptation to a corruption."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

import privtune as pt
from privtune.data.corruptions import corrupt
from privtune.feedback.metrics import hits
from privtune.lab.handles import DataHandle, Weights
from privtune.models import fit, flip_and_shift, predict, resnet26, seeded

Labelled = tuple[Tensor, Tensor]  # images and their labels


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
    keys = norm_keys(source, width, seed, device)
    seen, unseen = split(data, corruption, support, holdout, seed)
    account: dict[str, Any] = {}
    if method in ("INI", "BN"):
        path = {0: pt.baselines.ini(keys)}
    elif method == "Tent":
        path = {0: tent(keys, seen, seed)}
    elif method == "OPT":
        path = {0: pt.baselines.opt(keys, *seen, epochs=10, batch_stats=True, seed=seed)}
    else:
        search = papers_search(method, keys, batch_size, importance, seed)
        holder = new_holder(keys, seen, queries, batch_stats, metric)
        path = pt.tune(search, holder, checkpoints=[*watch, *(queries * n // 10 for n in range(11))]).snapshots
        account = {"spent": holder.spent, "layer_queries": getattr(search, "queries", None)}
        del holder  # and its cached activations
    return account | Observer(keys, seen, unseen, batch_stats, frozen=method == "INI").along(path, watch)


def norm_keys(source: Weights | None, width: int, seed: int, device: torch.device) -> pt.KeyParameters:
    """The normalisation layers of the `source` network, or else of one with random weights."""
    with seeded(seed):
        model = resnet26(width)
    return pt.KeyParameters((source.load_into(model) if source else model).to(device), "norm")


def tent(keys: pt.KeyParameters, seen: Labelled, seed: int, **settings: Any) -> Tensor:
    """Tent, for as many steps as one pass over the paper's 5,000 images would take."""
    images = seen[0]
    return pt.baselines.tent(keys, images, epochs=min(10, max(1, 5000 // len(images))), seed=seed, **settings)


def papers_search(
    method: str, keys: pt.KeyParameters, batch_size: int | None, importance: bool, seed: int
) -> pt.Search:
    """LCPS, PPS or RS, with the paper's sigma and step."""
    if method == "LCPS":
        return pt.LCPS(keys, batch_size=batch_size, seed=seed, importance=importance)
    if method == "PPS":
        return pt.PPS(keys, batch_size=batch_size or len(keys) // 32 * 2, seed=seed)
    if method == "RS":
        return pt.RandomSearch(keys, batch_size=batch_size, seed=seed)
    raise pt.InputError(f"Unknown method '{method}'. Choose from: INI, BN, Tent, OPT, LCPS, PPS, RS.")


def new_holder(
    keys: pt.KeyParameters, seen: Labelled, queries: int, batch_stats: int, metric: str = "accuracy"
) -> pt.DataHolder:
    """LCPS revisits layers at random, and is faster the more activations stay cached. Scores do not depend on that."""
    memory = min(psutil.virtual_memory().available // 2, 2**33) if keys.vector().is_cpu else None
    return pt.DataHolder(keys, *seen, metric=metric, budget=queries, batch_stats=batch_stats, memory=memory)


class Observer:
    """The experimenter's view, which steers no search. With `frozen`, the network keeps its own statistics."""

    def __init__(
        self, keys: pt.KeyParameters, seen: Labelled, unseen: Labelled, batch_stats: int, *, frozen: bool = False
    ) -> None:
        self._support = pt.DataHolder(keys, *seen, digits=None, batch_stats=None if frozen else batch_stats)
        (self._images, self._labels), self._batch_size = unseen, batch_stats

    def outputs(self, theta: Tensor) -> Tensor:
        """What the deployed model, with the support set's statistics, gives for the holdout images."""
        deployed = self._support.finalize(theta).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return predict(deployed, self._images, batch_size=self._batch_size)

    def correct(self, theta: Tensor) -> Tensor:
        return hits(self.outputs(theta), self._labels)

    def error(self, theta: Tensor) -> float:
        return 100 * (1 - self.correct(theta).double().mean().item())

    def support_error(self, thetas: Tensor) -> Tensor:
        return 100 * (1 - self._support(thetas))

    def along(self, path: dict[int, Tensor], watch: Sequence[int]) -> dict[str, Any]:
        """Support error all along a search's `path`, and the holdout images at its end and at `watch`."""
        thetas, positions = torch.stack(list(path.values())).unique_consecutive(dim=0, return_inverse=True)
        outputs = self.outputs(thetas[-1])
        return {
            "steps": list(path),
            "support_error": self.support_error(thetas)[positions],
            "watched_error": [self.error(path[n]) for n in watch],
            "correct": hits(outputs, self._labels),
            "in_top5": hits(outputs, self._labels, 5),
        }


def split(data: DataHandle, corruption: str, support: int, holdout: int, seed: int) -> list[Labelled]:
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
