"""Run a notebook's searches, each after its adversary's, and pick a model from each."""

from typing import Any

import numpy as np
import pandas as pd

from privtune.errors import SearchFailed
from privtune.lab.handles import DataHandle
from privtune.lab.notebook import Lab
from privtune.lab.steps.face_sizes import FaceSizes
from privtune.lab.steps.faces import find_adversary, report, search
from privtune.leakage.recipes import RECIPE_FIELDS

Pair = tuple[str, str | None]  # the main task, and the private one or None
ALLOWANCE = 0.05  # the accuracy that a choice may give up for less risk


def run_searches(
    lab: Lab,
    data: DataHandle,
    size: FaceSizes,
    pairs: list[Pair],
    *,
    four: bool = False,
    panel: bool = False,
    seed: int | list[int] | None = None,
) -> pd.DataFrame:
    """The trials of a search for each pair, in one table. A pair without a private task seeks accuracy alone.

    With `panel`, risk is measured by the audit's adversaries, and not by the paper's.
    `seed` may list one for each pair.
    """
    seeds = np.broadcast_to(lab.seeds(1) if seed is None else seed, len(pairs)).tolist()
    shared: dict[str, Any] = {"data": data, "setup": size.setup}
    calls: list[dict[str, Any]] = [
        {"main": main, "private": private, "seed": each} for (main, private), each in zip(pairs, seeds, strict=True)
    ]
    if guarded := [call for call in calls if call["private"] and not panel]:
        found = lab.run(find_adversary, guarded, effort=size.effort, **shared)
        for call, recipe in zip(guarded, found.recipe, strict=True):
            call.update(adversary=recipe, effort=size.effort)
    # The main tasks take turns: searches for one begin with the same networks, and would wait for each other.
    order = pd.DataFrame(calls).groupby("main").cumcount().sort_values(kind="stable").index
    searches = lab.run(search, [calls[index] for index in order], trials=size.trials, four=four, **shared)
    searches = searches.set_axis(order).sort_index()
    tables = [
        pd.DataFrame(table).assign(main=call["main"], private=call["private"], seed=call["seed"])
        for call, table in zip(calls, searches.table, strict=True)
    ]
    return pd.concat(tables, ignore_index=True).assign(accuracy=lambda trials: 1 - trials.error)


def both_searches(lab: Lab, data: DataHandle, size: FaceSizes, seed: int | None = None) -> pd.DataFrame:
    """The trials of a search for each of `size.pairs`, and of one for the accuracy of each main task alone."""
    mains = dict.fromkeys(main for main, _ in size.pairs)
    return run_searches(lab, data, size, [*size.pairs, *((main, None) for main in mains)], seed=seed)


def chosen_models(
    lab: Lab, data: DataHandle, size: FaceSizes, trials: pd.DataFrame, *, publish: bool = False
) -> pd.DataFrame:
    """For each pair and seed, the report on the model of each search: HPO's for accuracy, and MO-HPO's for both.

    A seed without searches of its own trains the first seed's choices.
    """
    shared: dict[str, Any] = {"data": data, "setup": size.setup, "effort": size.effort}
    first, *others = lab.seeds(size.seeds)

    def picks(seed: int) -> list[dict[str, Any]]:
        own = trials[trials.seed == (seed if seed in set(trials.seed) else first)]
        return [
            {
                "main": main,
                "private": private,
                "recipe": choose(own[(own.main == main) & which], ALLOWANCE),
                "seed": seed,
            }
            for main, private in size.pairs
            for which in (own.private.isna(), own.private == private)
        ]

    tables = [lab.run(report, picks(first), publish=publish, **shared)]
    if others:
        tables.append(lab.run(report, [pick for seed in others for pick in picks(seed)], **shared))
    models = pd.concat(tables, ignore_index=True)
    return models.assign(method=["HPO", "MO-HPO"] * (len(models) // 2), accuracy=1 - models.error)


def choose(trials: pd.DataFrame, allowance: float) -> dict[str, Any]:
    """The recipe with the least risk among those of one search's front within `allowance` of its best accuracy."""
    front = trials[trials.on_front]
    if front.empty:
        raise SearchFailed("No usable trial reached the full budget, so there is no model to choose. Run more trials.")
    near = front[front.error <= front.error.min() + allowance]
    best = near.sort_values(["risk", "error"] if near.private.notna().all() else "error", kind="stable")
    return best[RECIPE_FIELDS].to_dict("records")[0]


def with_features(trials: pd.DataFrame) -> pd.DataFrame:
    """The trials that could be measured, with each hyper-parameter as a number."""
    trials = trials.dropna(subset=["risk", "error"])
    return trials.assign(
        log_epochs=np.log(trials.budget),
        log_rate=np.log10(trials.learning_rate) - (trials.optimizer == "SGD"),  # SGD's range lies ten times higher
        log_decay=np.log10(trials.weight_decay),
        focal=trials.loss == "focal",
        sgd=trials.optimizer == "SGD",
        arcface=trials["head"] == "ArcFace",
        cosface=trials["head"] == "CosFace",
    )


def full_budget_counts(trials: pd.DataFrame) -> pd.DataFrame:
    """For each search: its trials, those that reached the full budget, and how many of these were usable."""
    full = trials.budget == trials.budget.max()
    marks = {"trials": True, "at the full budget": full, "usable there": full & (trials.status == "ok")}
    marked = trials.fillna({"private": "none"}).assign(**marks, **{"on the front": trials.on_front})
    return marked.groupby(["main", "private"], sort=False)[[*marks, "on the front"]].sum()
