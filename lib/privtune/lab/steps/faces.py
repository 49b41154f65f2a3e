"""The units that the leakage notebooks share."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import privtune as pt
from privtune.lab.handles import DataHandle
from privtune.lab.steps.bench import Bench, Settings, name_of
from privtune.lab.steps.face_sizes import Effort, Setup
from privtune.leakage.recipes import Recipe, table_1


def find_adversary(
    data: DataHandle,
    setup: Setup,
    effort: Effort,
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
    setup: Setup,
    main: str,
    trials: int,
    seed: int,
    workspace: Path,
    device: torch.device,
    private: str | None = None,
    adversary: Settings | None = None,
    effort: Effort | None = None,
    four: bool = False,
) -> dict[str, Any]:
    """One whole search, measured on the choosing rows.

    Without a `private` attribute it is for accuracy alone. Without an `adversary`, the audit's panel gives the risk.
    """
    bench = Bench(data, setup, main, seed, workspace, device)

    def objective(config: Settings, epochs: int) -> dict[str, float]:
        trained = bench.trained(Recipe.of(config), epochs)
        measured = trained.utility("choose") | trained.probe_risks()
        if private and adversary and effort:
            measured["risk"] = trained.risk(private, Recipe(**adversary), effort, "choose")
        elif private:
            measured["risk"] = trained.panel_risk(private)
        if trained.collapsed():
            raise pt.TrialFailed("collapsed", measured)
        return measured

    objectives = ["error", "risk"] if private else ["error"]
    journal = bench.folder / f"{name_of(private, adversary, effort, four)}.jsonl"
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
    setup: Setup,
    effort: Effort,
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
        return trained.measure(private, effort) | {"weights": trained.network.state_dict()}
    except pt.TrialFailed as failure:  # under another seed than the search's
        return {"status": failure.status}
