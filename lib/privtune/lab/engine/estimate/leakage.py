"""The work of the notebooks on the leakage paper, counted from their sizes as in `feedback`."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch

from privtune.lab.engine.estimate import speeds
from privtune.lab.engine.estimate.cost import Cost
from privtune.lab.steps.comparison import CANDIDATES

Parts = Iterator[tuple[str, Cost]]

_TRAINED = 0.3  # the share of the full budget that a trial trains for, given resumed and shared checkpoints
_ADVERSARY_TRAINED = 0.65  # the same for an adversary, which always starts afresh
_PROPOSAL = 0.2  # seconds that SMAC takes for a trial


class _Faces:
    def __init__(self, size: SimpleNamespace, device: torch.device, data: str = "fairface") -> None:
        setup, self.size, self.data = size.setup, size, data
        body = setup.get("body", "VGG16")
        self.name = f"{data}, {body}"
        self.speed, width = speeds.face(body, setup["width"], setup["pixels"], setup["hidden"], device)
        self.images, measured = size.faces["train"] + size.faces["validation"], setup["adversary"] + setup["choose"]
        self.rows = size.faces["train"] - measured

        self.epoch = self.rows * self.speed.train
        self.training = setup["budgets"][1] * self.epoch
        self.head = speeds.adversary(width, setup["hidden"], device)
        self.adversary = size.effort["budgets"][1] * setup["adversary"] * self.head
        self.audit = speeds.audit(self.images - self.rows, width)
        self.look = measured * self.speed.predict + self.adversary + self.audit / 20  # the last for the probes
        self.adversary_search = size.effort["trials"] * (_ADVERSARY_TRAINED * self.adversary + _PROPOSAL)
        self.cell = self.adversary_search + self.look + self.audit
        self.memory = self.images * (6 * size.faces["size"] ** 2 + 28 * width) + 200 * self.speed.activations

    def part(self, name: str, seconds: float, networks: float = 0) -> tuple[str, Cost]:
        memory = self.memory + 4 * self.speed.weights
        return f"{self.name}: {name}", Cost(seconds, memory, networks * self.speed.weights, frozenset([self.data]))

    def searches(self, name: str, count: int, extra: float = 0) -> tuple[str, Cost]:
        trial = _TRAINED * self.training + self.look + _PROPOSAL + extra
        seconds = count * (self.size.trials * trial + self.adversary_search)
        return self.part(name, seconds, 2 * count * self.size.trials)  # a checkpoint holds its optimiser too

    def chosen(self) -> Parts:
        pairs, mains = len(self.size.pairs), len({main for main, _ in self.size.pairs})
        yield self.searches("searches", pairs)
        yield self.searches("searches for accuracy", mains, -self.adversary)
        networks = (pairs + mains) * self.size.seeds
        seconds = (networks - pairs - mains) * self.training + 2 * pairs * self.size.seeds * self.cell
        yield self.part("chosen models", seconds, 2 * networks)

    def defences(self, *methods: str) -> Parts:
        yield from self.chosen()
        refit, embedding = 40_000 * self.head, self.images * self.speed.predict
        for method in methods:
            plans = len(CANDIDATES[method][:: self.size.stride])
            fitting = {"ARL": 4 * self.epoch + embedding, "DL": 15 * self.rows * self.head}.get(method, refit)
            once = embedding + (3 * self.epoch if method == "S-DP" else 0)
            seconds = 2 * once + plans * (fitting + self.adversary) + self.size.seeds * (once + fitting + self.cell)
            yield self.part(method, len(self.size.pairs) * seconds)


def adversaries(size: SimpleNamespace, device: torch.device) -> Parts:
    faces = _Faces(size, device)
    each = 1.8 * faces.training + (3 + size.rivals) * faces.look  # some recipes are drawn again
    yield faces.part("adversaries", size.networks * each + faces.adversary_search, 6 * size.networks)


def search(size: SimpleNamespace, device: torch.device) -> Parts:
    return _Faces(size, device).chosen()


def defences(size: SimpleNamespace, device: torch.device) -> Parts:
    faces = _Faces(size, device)
    yield from faces.defences("Noisy", "DL", "ARL", "DP", "S-DP", "MO-HPO+DP")
    yield faces.part("a third attribute", 2 * len(size.pairs) * size.seeds * faces.cell)


def hyperparameters(size: SimpleNamespace, device: torch.device) -> Parts:
    faces = _Faces(size, device)
    yield faces.searches("searches", len(size.pairs))
    yield faces.searches("four parameters", len(size.four))


def second_network(size: SimpleNamespace, device: torch.device) -> Parts:
    return _Faces(size, device).defences("Noisy", "DL", "DP", "MO-HPO+DP")


def celeba(size: SimpleNamespace, device: torch.device) -> Parts:
    return _Faces(size, device, "celeba").defences("Noisy", "DL", "DP", "MO-HPO+DP")


def stronger(size: SimpleNamespace, device: torch.device) -> Parts:
    faces = _Faces(size, device)
    yield from faces.defences(*CANDIDATES)
    yield faces.searches("against the panel", 1, faces.audit)
    yield faces.part("both fronts", (4 + size.seeds) * faces.cell + (size.seeds - 1) * faces.training)
