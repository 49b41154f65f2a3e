"""The units that tune a defence and measure it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import privtune as pt
from privtune.lab.handles import DataHandle, Weights
from privtune.lab.steps.bench import Bench, Settings, Trained
from privtune.lab.steps.face_sizes import Effort, Setup
from privtune.leakage import panel
from privtune.leakage.defences import DEFENCES, Examples
from privtune.leakage.defences.base import Filter
from privtune.leakage.recipes import Recipe
from privtune.leakage.risk import risk, risk_interval
from privtune.leakage.training import Network

_STOCK_ADVERSARY = Recipe(100, "cross-entropy", "Adam", 1e-3, weight_decay=0.0)


class Step(NamedTuple):
    defence: str  # its name in DEFENCES, or "Prediction"
    settings: Settings  # its arguments


Plan = list[Step]  # applied in order


class _Filtered(Trained):
    """A network whose body is that of `before` and then a filter, so that no image has to be embedded again."""

    def __init__(self, before: Trained, network: Network) -> None:
        super().__init__(before.bench, network)
        self._before = before

    def _embed(self, rows: str) -> Tensor:
        with torch.no_grad():
            return self.network.body.get_submodule("1")(self._before.embeddings(rows).to(self.bench.device)).cpu()


class _Answer(nn.Module):
    """The highest logit as one, and the others as zero."""

    def forward(self, logits: Tensor) -> Tensor:
        return nn.functional.one_hot(logits.argmax(dim=1), logits.shape[1]).float()


def _prediction_only(before: Trained) -> Trained:
    """The plain baseline: the network's answer is all that leaves the device."""
    network, classes = before.network, before.bench.classes
    repeat = nn.Linear(classes, classes, bias=False, device=before.bench.device)
    nn.init.eye_(repeat.weight)
    return Trained(before.bench, Network(nn.Sequential(network.body, network.head, _Answer()), repeat, network.pixels))


class _Workshop:
    """Applies plans to one stored network. Plans that begin alike share that work."""

    def __init__(self, bench: Bench, recipe: Settings, weights: Weights, private: str) -> None:
        self.bench, network, rows = bench, bench.build(Recipe(**recipe)), bench.sets["network"]
        weights.load_into(network)
        labels = (torch.from_numpy(rows.labels[name]).to(bench.device) for name in (bench.main, private))
        self.examples, self._starts = Examples(rows.images, *labels), {"[]": Trained(bench, network)}

    def defended(self, plan: Plan) -> Trained:
        if not plan:
            return self._starts["[]"]
        if (start := str(plan[:-1])) not in self._starts:
            self._starts[start] = self.defended(plan[:-1])
        before, (name, settings) = self._starts[start], plan[-1]
        if name == "Prediction":
            return _prediction_only(before)
        defence, given = DEFENCES[name](**settings), (self.examples, self.bench.setup["hidden"], self.bench.seed)
        if isinstance(defence, Filter):
            return _Filtered(before, defence.attach(before.network, before.embeddings("network"), *given))
        return Trained(self.bench, defence.apply(before.network, *given))


def try_plans(
    data: DataHandle,
    setup: Setup,
    epochs: int,
    main: str,
    private: str,
    recipe: Settings,
    network: Weights,
    plans: list[Plan],
    seed: int,
    workspace: Path,
    device: torch.device,
) -> dict[str, Any]:
    """Each plan's accuracy and risk on the choosing rows, and the network's accuracy without any.

    The risk is the higher of the closed-form probe's and that of a stock adversary trained for `epochs`.
    """
    workshop = _Workshop(Bench(data, setup, main, seed, workspace, device), recipe, network, private)
    rows = []
    for plan in plans:
        try:
            model = workshop.defended(plan)
            known, unseen, truth = (
                model.embeddings("adversary"),
                model.embeddings("choose"),
                model.labels("choose", private),
            )
            whiten = panel.whitener(known.numpy())
            probe = panel.probe(whiten(known.numpy()), model.labels("adversary", private))
            found = [probe(whiten(unseen.numpy())), model.adversary(private).guess(_STOCK_ADVERSARY, epochs, unseen)]
            highest, bound = max(risk(g, truth) for g in found), max(risk_interval(g, truth)[1] for g in found)
            rows.append((1 - model.utility("choose")["error"], highest, bound, int(model.collapsed())))
        except pt.TrialFailed:
            rows.append((np.nan, np.nan, np.nan, 1))
    columns = dict(zip(("accuracy", "risk", "bound", "collapsed"), zip(*rows, strict=True), strict=True))
    return {"before": 1 - workshop.defended([]).utility("choose")["error"], "table": columns}


def defend(
    data: DataHandle,
    setup: Setup,
    effort: Effort,
    main: str,
    private: str,
    recipe: Settings,
    network: Weights,
    plan: Plan,
    seed: int,
    workspace: Path,
    device: torch.device,
) -> dict[str, Any]:
    """Apply a plan to a network, search for its adversary anew, and measure both on the reporting rows."""
    workshop = _Workshop(Bench(data, setup, main, seed, workspace, device), recipe, network, private)
    try:
        return workshop.defended(plan).measure(private, effort)
    except pt.TrialFailed as failure:
        return {"status": failure.status}


def audit_whole(
    data: DataHandle,
    setup: Setup,
    main: str,
    private: str,
    recipe: Settings,
    network: Weights,
    plan: Plan,
    seed: int,
    workspace: Path,
    device: torch.device,
) -> dict[str, Any]:
    """Apply a plan as `defend` does, and audit it with the two reserves too."""
    workshop = _Workshop(Bench(data, setup, main, seed, workspace, device), recipe, network, private)
    return workshop.defended(plan).audited(private, thorough=True)
