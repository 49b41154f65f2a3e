"""Face networks for the leakage notebooks: their rows, their training and their measurement."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

import privtune as pt
from privtune.data import pretrained
from privtune.devices import worthwhile
from privtune.lab.engine.units import digest
from privtune.lab.handles import DataHandle
from privtune.lab.steps.face_sizes import Effort, Setup
from privtune.leakage import panel
from privtune.leakage.adversary import Adversary
from privtune.leakage.recipes import Recipe, random_recipes, table_1
from privtune.leakage.risk import balanced_accuracy, risk, risk_interval
from privtune.leakage.training import Network, Schedule, is_collapsed, train
from privtune.models import ir_se, seeded
from privtune.models.heads import head
from privtune.models.mlp import projector
from privtune.models.vgg import vgg16, vgg16_outputs

Settings = dict[str, Any]
_DRAWS = 20  # random recipes to try for one that gives a usable network
_EXAMPLES = 6  # the first reporting rows, whose predictions are recorded


@dataclass(frozen=True)
class Faces:
    images: Tensor
    labels: dict[str, np.ndarray]
    rows: list[int]  # in the data set's own split


@lru_cache(maxsize=1)
def four_sets(data: DataHandle, adversary: int, choose: int, device: torch.device) -> dict[str, Faces]:
    """Disjoint rows to train the network, to train the adversary, to choose and to report, on the device.

    The validation split reports. Of an image that occurs twice, only the first copy is kept.
    """
    training, validation = data.load()["train"], data.load()["validation"]
    ends = np.cumsum([len(training.y) - adversary - choose, adversary])
    if ends[0] < 2:
        raise pt.InputError(
            f"{adversary} + {choose} of {len(training.y)} rows leave none to train on. Set fewer aside."
        )
    blocks = [(training, rows) for rows in np.split(np.arange(len(training.y)), ends)]
    seen: dict[bytes, tuple[str, int]] = {}
    sets = {}
    for name, (part, rows) in zip(
        ("network", "adversary", "choose", "report"), [*blocks, (validation, np.arange(len(validation.y)))], strict=True
    ):
        kept = [
            row
            for row in rows
            if seen.setdefault(hashlib.sha1(part.x[row].tobytes()).digest(), (name, row)) == (name, row)
        ]
        images = torch.from_numpy(part.x[kept]).permute(0, 3, 1, 2).to(device)
        sets[name] = Faces(images, {attribute: labels[kept] for attribute, labels in part.attributes.items()}, kept)
    return sets


@lru_cache(maxsize=1)
def frozen_sets(data: DataHandle, adversary: int, choose: int, device: torch.device) -> dict[str, Faces]:
    """The `four_sets` with DINOv2's features for images, standardised on the rows that train the network."""
    sets = four_sets(data, adversary, choose, torch.device("cpu"))
    features = (pretrained.stand_in_features if data.stand_in else pretrained.dinov2_features)(data.load())
    own = {name: features["validation" if name == "report" else "train"][each.rows] for name, each in sets.items()}
    deviation, mean = torch.std_mean(own["network"], dim=0)
    return {name: replace(each, images=((own[name] - mean) / deviation).to(device)) for name, each in sets.items()}


def new_network(setup: Setup, kind_of_head: str, classes: int, device: torch.device) -> Network:
    width, pixels = setup["width"], setup["pixels"]
    if setup.get("body") == "DINOv2":
        on_top = projector(pretrained.FEATURES, 2 * setup["hidden"], width)
        return Network(on_top, head(kind_of_head, width, classes, setup["hidden"]), None).to(device)
    body, outputs = {
        "VGG16": lambda: (vgg16(width), vgg16_outputs(width, pixels)),
        "IR-SE-50": lambda: (ir_se.ir_se_50(width, pixels), ir_se.OUTPUTS),
    }[setup.get("body", "VGG16")]()
    network = Network(body, head(kind_of_head, outputs, classes, setup["hidden"]), pixels)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Bench:
    """Trains and measures networks for one main task. Each training is kept in `workspace`, for every search."""

    def __init__(
        self, data: DataHandle, setup: Setup, main: str, seed: int, workspace: Path, device: torch.device
    ) -> None:
        self.data, self.setup, self.main, self.seed, self.device = data, setup, main, seed, device
        sets = frozen_sets if setup.get("body") == "DINOv2" else four_sets
        self.sets = sets(data, setup["adversary"], setup["choose"], device)
        self.classes, self.full = len(data.load().attributes[main]), setup["budgets"][1]
        self.folder = workspace / name_of(data.load().fingerprint, setup, main, seed)

    def build(self, recipe: Recipe) -> Network:
        with seeded(self.seed):
            return new_network(self.setup, recipe.head, self.classes, self.device)

    def trained(self, recipe: Recipe, epochs: int) -> "Trained":
        network, rows, folder = self.build(recipe), self.sets["network"], self.folder / name_of(asdict(recipe))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # a search beside this one may want the same network
            labels = torch.from_numpy(rows.labels[self.main]).to(self.device)
            schedule = Schedule(self.full, self.setup["drops"])
            train(network, rows.images, labels, recipe, epochs, schedule, self.seed, folder)
        return Trained(self, network)

    def random_usable(self, series: int, epochs: int) -> tuple[Recipe, "Trained"]:
        """The first of a series of random recipes whose network is neither diverged nor collapsed."""
        for recipe in random_recipes(table_1(), _DRAWS, series):
            try:
                if not (trained := self.trained(recipe, epochs)).collapsed():
                    return recipe, trained
            except pt.TrialFailed:
                continue
        raise pt.SearchFailed(f"None of {_DRAWS} random recipes learnt {self.main}. Use more rows or epochs.")


class Trained:
    """A network with its embeddings, each set of which is computed once."""

    def __init__(self, bench: Bench, network: Network) -> None:
        self.bench, self.network = bench, network
        self._embeddings: dict[str, Tensor] = {}

    def embeddings(self, rows: str) -> Tensor:
        if rows not in self._embeddings:
            with seeded(1000 * self.bench.seed + 500 + list(self.bench.sets).index(rows)):  # a defence may add noise
                self._embeddings[rows] = self._embed(rows)
        if not self._embeddings[rows].isfinite().all():
            raise pt.TrialFailed("diverged")
        return self._embeddings[rows]

    def _embed(self, rows: str) -> Tensor:
        return self.network.embed(self.bench.sets[rows].images)

    def labels(self, rows: str, attribute: str) -> np.ndarray:
        return self.bench.sets[rows].labels[attribute]

    def utility(self, rows: str) -> dict[str, float]:
        guesses, labels = self.network.classify(self.embeddings(rows)), self.labels(rows, self.bench.main)
        return {"error": float((guesses != labels).mean()), "balanced_accuracy": balanced_accuracy(guesses, labels)}

    def collapsed(self) -> bool:
        return is_collapsed(self.network.classify(self.embeddings("choose")), self.labels("choose", self.bench.main))

    def adversary(self, private: str) -> Adversary:
        known, hidden = self.embeddings("adversary"), self.bench.setup["hidden"]
        known = known.to(worthwhile(self.bench.device, known.shape[1] * hidden))
        return Adversary(known, torch.from_numpy(self.labels("adversary", private)), hidden, self.bench.seed)

    def best_adversary(self, private: str, effort: Effort) -> Recipe:
        return self.adversary(private).search(self.embeddings("choose"), self.labels("choose", private), **effort)

    def risk(self, private: str, recipe: Recipe, effort: Effort, rows: str) -> float:
        guesses = self.adversary(private).guess(recipe, effort["budgets"][1], self.embeddings(rows))
        return risk(guesses, self.labels(rows, private))

    def probe_risks(self) -> dict[str, float]:
        """The closed-form probe's risk on the choosing rows, for every attribute but the main one."""
        whiten = panel.whitener(self.embeddings("adversary").numpy())
        known, unseen = (whiten(self.embeddings(rows).numpy()) for rows in ("adversary", "choose"))
        return {
            f"probe_{name}": risk(panel.probe(known, labels)(unseen), self.labels("choose", name))
            for name, labels in self.bench.sets["adversary"].labels.items()
            if name != self.bench.main
        }

    def panel_risk(self, private: str) -> float:
        """The highest risk that an adversary of the audit's panel reaches on the choosing rows."""
        known, unseen = (self.embeddings(rows).numpy() for rows in ("adversary", "choose"))
        found = panel.guesses(known, self.labels("adversary", private), unseen, self.bench.seed)
        return max(risk(guesses, self.labels("choose", private)) for guesses in found.values())

    def measure(self, private: str, effort: Effort) -> dict[str, Any]:
        """One cell of a table: search for an adversary afresh, and measure it and the audit on the reporting rows."""
        strongest = self.best_adversary(private, effort)
        guesses = self.adversary(private).guess(strongest, effort["budgets"][1], self.embeddings("report"))
        labels, truth = self.labels("report", self.bench.main), self.labels("report", private)
        measured = {
            "status": "collapsed" if self.collapsed() else "ok",
            "rows": len(labels),
            "majority": np.bincount(labels).max() / len(labels),
            "risk": risk(guesses, truth),
            "risk_interval": risk_interval(guesses, truth),
            "adversary": asdict(strongest),
        }
        return self.utility("report") | measured | self.audited(private) | self.examples(private, guesses)

    def audited(self, private: str, thorough: bool = False) -> dict[str, Any]:
        """What `pt.audit` finds, when it trains, chooses and reports on the same rows as the paper's adversary."""
        sets = {"adversary": "train", "choose": "choose", "report": "report"}
        audit = pt.audit(
            torch.cat([self.embeddings(rows) for rows in sets]),
            *(np.concatenate([self.labels(rows, name) for rows in sets]) for name in (private, self.bench.main)),
            parts=np.concatenate([np.full(len(self.embeddings(rows)), part) for rows, part in sets.items()]),
            seed=self.bench.seed,
            thorough=thorough,  # without it, every cell has the same three adversaries
            memory=None,
        )
        return {
            "floor": audit.floor,
            "audit_risk": audit.risk,
            "audit_interval": audit.interval,
            "audit_adversary": audit.adversary,
            "panel": dict(zip(audit.adversaries.adversary, audit.adversaries.risk, strict=True)),
        }

    def examples(self, private: str, guesses: np.ndarray) -> dict[str, Any]:
        """The labels and predictions of the first reporting rows."""
        if self.bench.data.name != "fairface":  # CelebA's terms allow only aggregates
            return {}
        columns: dict[str, Any] = {
            "row": self.bench.sets["report"].rows,
            "main": self.labels("report", self.bench.main),
            "answer": self.network.classify(self.embeddings("report")),
            "private": self.labels("report", private),
            "guess": guesses,
        }
        return {"examples": {name: " ".join(map(str, each[:_EXAMPLES])) for name, each in columns.items()}}


def name_of(*settings: Any) -> str:
    return digest(json.dumps(settings, sort_keys=True))
