"""Run a notebook's searches, each after its adversary's, and pick a model from each."""

from types import SimpleNamespace
from typing import Any

import pandas as pd

from privtune.errors import SearchFailed
from privtune.lab.handles import DataHandle
from privtune.lab.notebook import Lab
from privtune.lab.steps.faces import find_adversary, search
from privtune.leakage.recipes import Recipe

Pair = tuple[str, str | None]  # the main task, and the private one or None


def run_searches(
    lab: Lab, data: DataHandle, size: SimpleNamespace, pairs: list[Pair], *, four: bool = False
) -> pd.DataFrame:
    """The trials of a search for each pair, in one table. A pair without a private task seeks accuracy alone."""
    shared = {"data": data, "setup": size.setup, "seed": lab.seeds(1)[0]}
    calls: list[dict[str, Any]] = [{"main": main, "private": private} for main, private in pairs]
    if guarded := [call for call in calls if call["private"]]:
        found = lab.run(find_adversary, guarded, effort=size.effort, **shared)
        for call, recipe in zip(guarded, found.recipe, strict=True):
            call.update(adversary=recipe, effort=size.effort)
    searches = lab.run(search, calls, trials=size.trials, four=four, **shared)
    tables = [
        pd.DataFrame(table).assign(main=main, private=private)
        for (main, private), table in zip(pairs, searches.table, strict=True)
    ]
    return pd.concat(tables, ignore_index=True).assign(accuracy=lambda trials: 1 - trials.error)


def choose(trials: pd.DataFrame, allowance: float) -> dict[str, Any]:
    """The recipe with the least risk among those of one search's front within `allowance` of its best accuracy."""
    front = trials[trials.on_front]
    if front.empty:
        raise SearchFailed("No usable trial reached the full budget, so there is no model to choose. Run more trials.")
    near = front[front.error <= front.error.min() + allowance]
    best = near.sort_values(["risk", "error"] if near.private.notna().all() else "error", kind="stable")
    return best[list(Recipe.__dataclass_fields__)].to_dict("records")[0]
