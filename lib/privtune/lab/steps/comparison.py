"""Tune each defence on a notebook's chosen models, and measure it under every seed."""

from typing import Any

import pandas as pd

from privtune.errors import SearchFailed
from privtune.lab.engine.units import grid
from privtune.lab.handles import DataHandle
from privtune.lab.notebook import Lab
from privtune.lab.steps.defences import Plan, Step, defend, try_plans
from privtune.lab.steps.face_sizes import FaceSizes
from privtune.lab.steps.searches import ALLOWANCE

NOISE_BOUND = 0.03  # what Noisy must bring the risk's upper bound under


def _plans(name: str, **axes: Any) -> list[Plan]:
    return [[Step(name, settings)] for settings in grid(**axes)]


def _dp(epsilon: float) -> list[Plan]:
    return _plans("DP", epsilon=[epsilon], components=[8, 2], spread=[None, 2, 4, 8, 16])


# The settings that each method may choose from. The first is the authors'.
CANDIDATES: dict[str, list[Plan]] = {
    "Noisy": _plans("Noisy", noise=[0.01, 0.1, 0.25, 0.5, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11, 16, 32]),
    "DL": _plans("DL", weight=[0.01, 0.1, 1, 10], aside=[0.05, 0.5]),
    "ARL": _plans("ARL", weight=[10, 3, 1], rate=[1e-3, 1e-4]),
    "DP": _dp(0.5),
    "S-DP": [first + second for first in _plans("Siamese", rate=[1e-3, 1e-4]) for second in _dp(0.5)],
    "MO-HPO+DP": _dp(1.2),
    "LEACE": _plans("LEACE"),
    "MO-HPO+noise": _plans("Noisy", noise=[0.1, 0.03, 0.3, 1]),
    "prediction": _plans("Prediction"),
}


def defended_models(
    lab: Lab, data: DataHandle, size: FaceSizes, models: pd.DataFrame, methods: list[str], allowance: float = ALLOWANCE
) -> pd.DataFrame:
    """The rows of `chosen_models`, and one like them for each of `methods`, with the `plan` that tuning chose.

    Those named after MO-HPO start from its network, and the others from HPO's. Tuning uses a pair's first seed.
    """
    models = models.dropna(subset="weights")
    shared: dict[str, Any] = {"data": data, "setup": size.setup}
    starts = pd.concat(
        models[models.method == ("MO-HPO" if "MO-HPO" in method else "HPO")].assign(method=method) for method in methods
    ).rename(columns={"weights": "network"})
    call = ["main", "private", "recipe", "network", "seed"]

    first = starts[starts.seed == starts.groupby(["main", "private"]).seed.transform("min")]
    tuning = first[call].assign(plans=[CANDIDATES[method][:: size.stride] for method in first.method])
    tried = lab.run(try_plans, tuning.to_dict("records"), epochs=size.effort["budgets"][1], **shared)
    chosen = {
        (row.main, row.private, method): choose_plan(
            method, pd.DataFrame(row.table).assign(plan=row.plans), row.before, allowance
        )
        for method, row in zip(first.method, tried.itertuples(), strict=True)
    }
    picks = pd.DataFrame([chosen[key] for key in zip(starts.main, starts.private, starts.method, strict=True)])

    calls = starts[call].assign(plan=list(picks.plan)).to_dict("records")
    cells = lab.run(defend, calls, effort=size.effort, **shared)
    cells = cells.assign(method=list(starts.method), reached=picks.reached, accuracy=1 - cells.error)
    return pd.concat([models.assign(reached=True), cells], ignore_index=True)


def choose_plan(method: str, tried: pd.DataFrame, before: float, allowance: float = ALLOWANCE) -> dict[str, Any]:
    """Noisy takes the least noise that meets its bound, or else the most, marked as not `reached`.

    The others take the least risk within the allowance of the accuracy `before`, or else the best accuracy. They
    take a collapsed model only if there is no other.
    """
    tried = tried.dropna(subset="accuracy")
    if tried.empty:
        raise SearchFailed(f"Every setting of {method} diverged. Give it gentler ones in CANDIDATES.")
    if method == "Noisy":
        enough = tried[tried.bound < NOISE_BOUND]
        return {"plan": enough.plan.iloc[0] if len(enough) else tried.plan.iloc[-1], "reached": len(enough) > 0}
    usable = tried[tried.collapsed == tried.collapsed.min()]
    near = usable[usable.accuracy >= before - allowance]
    return {"plan": usable.plan[near.risk.idxmin() if len(near) else usable.accuracy.idxmax()], "reached": True}


def described(plan: Plan) -> str:
    """A plan's settings in a few words."""
    settings = {name: value for _, each in plan for name, value in each.items() if name != "epsilon"}
    return ", ".join(f"{name} {'as it is' if value is None else f'{value:g}'}" for name, value in settings.items())
