"""Face networks for the leakage notebooks: their rows, their training, their adversaries and the searches.

A `setup` is a dict of the network's sizes (width, pixels, hidden), its training (budgets, drops), and how many rows
are set aside for the adversary and for choosing. An `effort` is the trials and budgets of an adversary search.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

import privtune as pt
from privtune.lab.handles import DataHandle
from privtune.lab.units import digest
from privtune.leakage import panel
from privtune.leakage.adversary import Adversary
from privtune.leakage.recipes import Recipe, random_recipes, table_1
from privtune.leakage.risk import balanced_accuracy, risk, risk_interval
from privtune.leakage.training import Network, Schedule, is_collapsed, train
from privtune.models import seeded
from privtune.models.heads import head
from privtune.models.vgg import vgg16, vgg16_outputs

Settings = dict[str, Any]
_DRAWS = 20  # random recipes to try for one that gives a usable network


@dataclass(frozen=True)
class Faces:
    images: Tensor
    labels: dict[str, np.ndarray]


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
        ("network", "adversary", "choose", "report"),
        [*blocks, (validation, np.arange(len(validation.y)))],
        strict=True,
    ):
        kept = [
            row
            for row in rows
            if seen.setdefault(hashlib.sha1(part.x[row].tobytes()).digest(), (name, row)) == (name, row)
        ]
        images = torch.from_numpy(part.x[kept]).permute(0, 3, 1, 2).to(device)
        sets[name] = Faces(images, {attribute: labels[kept] for attribute, labels in part.attributes.items()})
    return sets


class Bench:
    """Trains and measures networks for one main task. Each training is kept in `workspace`, for every search."""

    def __init__(
        self, data: DataHandle, setup: Settings, main: str, seed: int, workspace: Path, device: torch.device
    ) -> None:
        self.setup, self.main, self.seed, self.device = setup, main, seed, device
        self.sets = four_sets(data, setup["adversary"], setup["choose"], device)
        self.classes, self.full = len(data.load().attributes[main]), setup["budgets"][1]
        self.folder = workspace / _name(data.load().fingerprint, setup, main, seed)

    def build(self, recipe: Recipe) -> Network:
        width, pixels = self.setup["width"], self.setup["pixels"]
        with seeded(self.seed):
            network = Network(
                vgg16(width),
                head(recipe.head, vgg16_outputs(width, pixels), self.classes, self.setup["hidden"]),
                pixels,
            )
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def trained(self, recipe: Recipe, epochs: int) -> "Trained":
        network, rows, folder = self.build(recipe), self.sets["network"], self.folder / _name(asdict(recipe))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # a search beside this one may want the same network
            labels = torch.from_numpy(rows.labels[self.main]).to(self.device)
            train(
                network,
                rows.images,
                labels,
                recipe,
                epochs,
                Schedule(self.full, self.setup["drops"]),
                self.seed,
                folder,
            )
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
            self._embeddings[rows] = self.network.embed(self.bench.sets[rows].images)
        if not self._embeddings[rows].isfinite().all():
            raise pt.TrialFailed("diverged")
        return self._embeddings[rows]

    def labels(self, rows: str, attribute: str) -> np.ndarray:
        return self.bench.sets[rows].labels[attribute]

    def utility(self, rows: str) -> dict[str, float]:
        guesses, labels = self.network.classify(self.embeddings(rows)), self.labels(rows, self.bench.main)
        return {
            "error": float((guesses != labels).mean()),
            "balanced_accuracy": balanced_accuracy(guesses, labels),
        }

    def collapsed(self) -> bool:
        return is_collapsed(self.network.classify(self.embeddings("choose")), self.labels("choose", self.bench.main))

    def adversary(self, private: str) -> Adversary:
        known = (
            self.embeddings("adversary").to(self.bench.device),
            torch.from_numpy(self.labels("adversary", private)),
        )
        return Adversary(*known, self.bench.setup["hidden"], self.bench.seed)

    def best_adversary(self, private: str, effort: Settings) -> Recipe:
        return self.adversary(private).search(self.embeddings("choose"), self.labels("choose", private), **effort)

    def risk(self, private: str, recipe: Recipe, effort: Settings, rows: str) -> float:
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


def find_adversary(
    data: DataHandle,
    setup: Settings,
    effort: Settings,
    main: str,
    private: str,
    seed: int,
    workspace: Path,
    device: torch.device,
) -> dict[str, Any]:
    """Section 4.1.2: search for an adversary against a half-trained network of a random recipe."""
    bench = Bench(data, setup, main, seed, workspace, device)
    return {"recipe": asdict(bench.random_usable(seed, (bench.full + 1) // 2)[1].best_adversary(private, effort))}


def search(
    data: DataHandle,
    setup: Settings,
    main: str,
    trials: int,
    seed: int,
    workspace: Path,
    device: torch.device,
    private: str | None = None,
    adversary: Settings | None = None,
    effort: Settings | None = None,
    four: bool = False,
) -> dict[str, Any]:
    """One whole search, measured on the choosing rows. Without a `private` attribute it is for accuracy alone."""
    bench = Bench(data, setup, main, seed, workspace, device)

    def objective(config: Settings, epochs: int) -> dict[str, float]:
        trained = bench.trained(Recipe.of(config), epochs)
        measured = trained.utility("choose") | trained.probe_risks()
        if private and adversary and effort:
            measured["risk"] = trained.risk(private, Recipe(**adversary), effort, "choose")
        if trained.collapsed():
            raise pt.TrialFailed("collapsed", measured)
        return measured

    objectives = ["error", "risk"] if private else ["error"]
    journal = bench.folder / f"{_name(private, adversary, effort, four)}.jsonl"
    study = pt.pareto_search(
        objective, table_1(four=four), trials, setup["budgets"], seed, objectives=objectives, journal=journal
    )
    recipes = [asdict(Recipe.of(study.configurations[number])) for number in study.trials.configuration]
    table = study.trials.drop(columns=list(table_1(four=four))).assign(
        on_front=study.trials.trial.isin(study.front.trial)
    )
    return {"table": table.to_dict("list") | {name: [recipe[name] for recipe in recipes] for name in recipes[0]}}


def report(
    data: DataHandle,
    setup: Settings,
    effort: Settings,
    main: str,
    private: str,
    recipe: Settings,
    seed: int,
    workspace: Path,
    device: torch.device,
) -> dict[str, Any]:
    """Train a chosen recipe in full, search for its adversary anew, and measure both on the reporting rows."""
    bench = Bench(data, setup, main, seed, workspace, device)
    try:
        trained = bench.trained(Recipe(**recipe), bench.full)
        strongest = trained.best_adversary(private, effort)
        guesses = trained.adversary(private).guess(strongest, effort["budgets"][1], trained.embeddings("report"))
    except pt.TrialFailed as failure:  # under another seed than the search's
        return {"status": failure.status}
    sets = {"adversary": "train", "choose": "choose", "report": "report"}
    audit = pt.audit(
        torch.cat([trained.embeddings(rows) for rows in sets]),
        *(np.concatenate([trained.labels(rows, name) for rows in sets]) for name in (private, main)),
        parts=np.concatenate([np.full(len(trained.embeddings(rows)), part) for rows, part in sets.items()]),
        seed=seed,
    )
    labels, truth = trained.labels("report", main), trained.labels("report", private)
    return trained.utility("report") | {
        "status": "collapsed" if trained.collapsed() else "ok",
        "majority": np.bincount(labels).max() / len(labels),
        "risk": risk(guesses, truth),
        "risk_interval": risk_interval(guesses, truth),
        "audit_risk": audit.risk,
        "floor": audit.floor,
        "adversary": asdict(strongest),
        "correct": trained.network.classify(trained.embeddings("report")) == labels,
        "found": guesses == truth,
        "weights": trained.network.state_dict(),
    }


def _name(*settings: Any) -> str:
    return digest(json.dumps(settings, sort_keys=True))
