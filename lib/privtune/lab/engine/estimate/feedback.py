"""The work of the notebooks on the feedback paper, counted from their sizes.

Each function yields named parts. Notebooks that share a part give it the same name.
"""

from collections.abc import Iterator
from types import SimpleNamespace

import torch

from privtune.data.shifts import PROVIDER
from privtune.devices import default_memory
from privtune.lab.engine.estimate import speeds
from privtune.lab.engine.estimate.cost import Cost

Parts = Iterator[tuple[str, Cost]]

_ADULT = {"source": 43832, "support": 2077, "inputs": 67}
_WHOLE_AMAZON = {"source": 1_200_000, "target": 68_000}
_VISDA = {"source": 152_397, "support": 27_694}
_SWEEP_SHARE = 0.45  # of a whole pass, which is what the average layer's candidate recomputes


def toy(size: SimpleNamespace, device: torch.device) -> Parts:
    training = size.steps * 90 * speeds.tabular(2, 20, 90, device).train
    ablation = sum(4 * speeds.last_layer_search(2, 20, 45, batch, queries, device) for batch, queries in size.fig8)
    yield "toy", Cost(size.seeds * (training + ablation))


def _adult_sources(size: SimpleNamespace, device: torch.device) -> tuple[str, Cost]:
    rows = size.networks * sum(size.epochs) * _ADULT["source"]
    return "Adult's networks", Cost(
        rows * speeds.tabular(_ADULT["inputs"], 80, 1024, device).train, 1e8, 0, _of("adult")
    )


def _adult_search(size: SimpleNamespace, device: torch.device, batch: int = 10, fair: bool = False) -> float:
    return speeds.last_layer_search(_ADULT["inputs"], 80, _ADULT["support"], batch, size.queries, device, fair)


def adult(size: SimpleNamespace, device: torch.device) -> Parts:
    yield _adult_sources(size, device)
    batches = [10] * (6 + 2 * len(size.shares)) + size.batches
    each = sum(_adult_search(size, device, batch) for batch in batches)
    yield "Adult", Cost(len(size.epochs) * size.networks * size.splits * each)


def fairness(size: SimpleNamespace, device: torch.device) -> Parts:
    yield _adult_sources(size, device)
    yield "fairness", Cost(len(size.epochs) * len(size.steps) * size.runs * _adult_search(size, device, fair=True))


def amazon(size: SimpleNamespace, device: torch.device) -> Parts:
    speed = speeds.text(**size.shape, device=device)
    source, target = (size.rows or rows for rows in _WHOLE_AMAZON.values())
    training = size.seeds * (2 * size.epochs * source + (10 + size.overfit) * target / 2) * speed.train
    searching = size.seeds * 4 * size.queries * target / 2 * speed.predict
    memory = source * (1000 + 8 * size.shape["length"]) + min(default_memory(device), target * speed.activations)
    yield "Amazon", Cost(training + searching, memory, 2 * size.seeds * speed.weights, _of("amazon"))


class _Cifar:
    """The seconds of one run of each method."""

    def __init__(self, size: SimpleNamespace, device: torch.device) -> None:
        self.size, self.device, self.support = size, device, size.rows["support"]
        self.speed = speeds.resnet(size.training["width"], size.rows["batch_stats"], device)
        self.scoring = (size.rows["holdout"] + 3 * self.support) * self.speed.predict
        self.descent = self.scoring + 10 * self.support * self.speed.train

    def source(self) -> tuple[str, Cost]:
        training = self.size.training
        seconds = training["rows"] * training["epochs"] * speeds.resnet(training["width"], 128, self.device).train
        return "CIFAR's network", Cost(seconds, 0, self.speed.weights, _of("cifar10"))

    def search(self, queries: int, share: float = 1.0) -> float:
        return self.scoring + (10 + share * queries) * self.support * self.speed.predict

    def cost(self, seconds: float) -> Cost:
        cached = min(default_memory(self.device), self.support * self.speed.activations)
        memory = 3072 * self.size.images["train"] + cached + 200 * self.speed.activations
        return Cost(seconds, memory, 0, _of("cifar10", *["cifar10c"] * (self.size.profile == "paper")))

    def comparison(self, queries: dict[str, int]) -> tuple[str, Cost]:
        each = self.search(queries["LCPS"], _SWEEP_SHARE) + 2 * self.scoring + 2 * self.descent
        duel = len(self.size.duel) * 2 * self.search(queries["PPS"])
        return "CIFAR's comparison", self.cost(len(self.size.corruptions) * each + duel)


def cifar(size: SimpleNamespace, device: torch.device) -> Parts:
    runs = _Cifar(size, device)
    yield runs.source()
    yield runs.comparison(size.queries)
    count = len(size.top5) * (2 * size.seeds - 1)
    yield "top 5", runs.cost(count * runs.search(size.queries["LCPS"], _SWEEP_SHARE))


def ablations(size: SimpleNamespace, device: torch.device) -> Parts:
    runs, sweep = _Cifar(size, device), max(108, 4 * size.training["width"])
    yield runs.source()
    each = runs.search(size.queries, _SWEEP_SHARE) + runs.search(sweep, 1 + _SWEEP_SHARE)
    yield "ablations", runs.cost(size.seeds * (each + runs.search(size.random_queries)))
    if size.visda and size.visda["imagenet"]:
        speed = speeds.resnet50(size.visda["pixels"], device)
        # Its activations do not fit in the cache, so every query is a whole pass.
        searching = size.seeds * size.visda["queries"] * _VISDA["support"] * speed.predict
        seconds = size.visda["epochs"] * _VISDA["source"] * speed.train + searching
        yield "VisDA-C", Cost(seconds, default_memory(device) + 64 * speed.activations, speed.weights, _of("visda"))


def guided(size: SimpleNamespace, device: torch.device) -> Parts:
    runs, corruptions = _Cifar(size, device), len(size.corruptions)
    yield runs.source()
    yield runs.comparison(size.queries)
    learning = len(PROVIDER) * size.directions["rows"] * runs.speed.train
    ours, rivals = runs.search(size.queries["Guided"]), runs.search(size.queries["LCPS"], _SWEEP_SHARE) + runs.descent
    seconds = learning + (3 * len(size.rehearsals) + corruptions) * (ours + rivals) + corruptions * ours
    yield "guided search", runs.cost(seconds + len(size.duel) * runs.search(size.queries["CMA-ES"]))


def _of(*names: str) -> frozenset[str]:
    return frozenset(names)
