"""Multi-objective, multi-fidelity search of hyper-parameters: section 3.1 of the leakage paper."""

import json
import math
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import trange

from privtune.checks import positive, whole
from privtune.errors import InputError, SearchFailed, TrialFailed
from privtune.leakage.journal import Journal
from privtune.leakage.study import Study

Objective = Callable[[dict[str, Any], Any], Any]
_OWN_COLUMNS = ("trial", "configuration", "budget", "origin", "status")


def pareto_search(
    objective: Objective,
    space: Any,
    trials: int = 80,
    budgets: tuple[float, float] = (5, 120),
    seed: int = 0,
    *,
    objectives: Sequence[str] = ("error", "risk"),
    eta: int = 3,
    journal: str | Path | None = None,
) -> Study:
    """Minimise the `objectives` of `objective(config, budget)` over `space`, with SMAC3's Hyperband and ParEGO.

    `space` is a ConfigurationSpace, or a dict of (low, high) ranges and lists of choices. The objective returns
    its costs in order, or a dict of them and any other numbers to record. If both `budgets` are whole, so is
    each trial's. With a `journal` file, a stopped search resumes to the trials of an unbroken one.
    """
    space, objectives = _as_space(space), [objectives] if isinstance(objectives, str) else list(objectives)
    trials, seed, eta = whole("trials", trials), whole("seed", seed, 0), whole("eta", eta, 2)
    if len(budgets) != 2 or positive("a budget", budgets[0]) > positive("a budget", budgets[1]):
        raise InputError(f"budgets must be the least and the greatest, such as (5, 120), not {budgets}.")
    names = [*_OWN_COLUMNS, *space, *objectives]
    if not objectives or len(set(names)) < len(names):
        raise InputError(f"Objectives and parameters need names of their own, and none of {', '.join(_OWN_COLUMNS)}.")
    limits = [float(budget) for budget in budgets]
    settings = {"space": _described(space), "objectives": objectives, "budgets": limits, "eta": eta, "seed": seed}
    log = Journal(journal, settings)

    if len(log.trials) < trials:
        from privtune.leakage.optimiser import Optimiser  # a finished search is read without SMAC

        with tempfile.TemporaryDirectory() as scratch:
            optimiser = Optimiser(space, objectives, [_least(limits[0], eta, log), limits[1]], eta, seed, Path(scratch))
            for number in trange(
                trials, desc="searching", unit="trial", delay=20, mininterval=5, leave=False, position=0
            ):
                if not (asked := optimiser.ask()):
                    break
                config, budget, origin = asked
                budget = round(budget) if all(limit.is_integer() for limit in limits) else budget
                head = {"config": json.loads(json.dumps(config)), "budget": budget}
                if number == len(log.trials):
                    log.add(head | {"origin": origin} | _attempt(objective, config, budget, objectives, names))
                elif any(log.trials[number][name] != value for name, value in head.items()):
                    raise InputError(
                        f"SMAC no longer proposes trial {number} of {journal}. Resume with the package versions "
                        "that began it, or name another file."
                    )
                optimiser.tell(_told(log.trials[: number + 1], objectives), usable=log.trials[number]["status"] == "ok")
    return _study(log.trials[:trials], list(space), objectives, limits[1])


def pareto_front(costs: np.ndarray) -> np.ndarray:
    """Which rows of `costs` no other row beats: none is as low in every column and lower in one."""
    others, own = costs[None], costs[:, None]
    beaten: np.ndarray = np.all(others <= own, axis=2) & np.any(others < own, axis=2)
    return ~np.any(beaten, axis=1)


def _least(budget: float, eta: int, log: Journal) -> float:
    """Just under the least budget, since SMAC rounds log(243) / log(3) down to 4 and would lose a rung.

    A journal that began without that rung goes on without it.
    """
    return budget if log.trials and math.isclose(log.trials[0]["budget"], eta * budget) else budget * (1 - 1e-9)


def _as_space(space: Any) -> Any:
    from ConfigSpace import ConfigurationSpace

    try:
        space = space if isinstance(space, ConfigurationSpace) else ConfigurationSpace(dict(space))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The space is not usable ({error}). Give each parameter a (low, high) range or a list."
        ) from None
    if not len(space):
        raise InputError("The space is empty. Give at least one parameter to search.")
    return space


def _described(space: Any) -> dict[str, Any]:
    described = space.to_serialized_dict()
    try:
        return json.loads(
            json.dumps({name: described[name] for name in ("hyperparameters", "conditions", "forbiddens")})
        )
    except TypeError:
        raise InputError(
            "A choice in the space is not text or a number. Use names, and look them up in the objective."
        ) from None


def _attempt(
    objective: Objective, config: dict[str, Any], budget: float, objectives: list[str], taken: list[str]
) -> dict[str, Any]:
    status = "ok"
    try:
        answer = objective(dict(config), budget)
    except TrialFailed as failure:
        status, answer = failure.status, failure.measured
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch reports it as a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        status, answer = "out of memory", {}
    try:
        if not isinstance(answer, Mapping):
            answer = dict(
                zip(
                    objectives, answer if isinstance(answer, tuple | list) or np.ndim(answer) else [answer], strict=True
                )
            )
        values = {str(name): float(value) for name, value in answer.items()}
        if status == "ok" and not all(math.isfinite(values[name]) for name in objectives):
            status = "diverged"
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"The objective returned {answer!r}. It must return a number for each of {objectives}, in order or "
            "in a dict of numbers. Name other costs with objectives=."
        ) from None
    if clashes := (values.keys() - objectives) & set(taken):
        raise InputError(f"The objective returned {sorted(clashes)}, which names another column. Rename it.")
    return {"status": status, "values": {name: value for name, value in values.items() if math.isfinite(value)}}


def _told(trials: list[dict[str, Any]], objectives: list[str]) -> list[float]:
    """The last trial's costs. A failed one gets the worst so far, or Hyperband would promote it as an extreme."""
    usable = [[trial["values"][name] for name in objectives] for trial in trials if trial["status"] == "ok"]
    if trials[-1]["status"] == "ok":
        return usable[-1]
    if not usable:
        return [1.0] * len(objectives)
    worst = np.max(usable, axis=0)
    return (worst + 1e-6 * (1 + np.abs(worst))).tolist()


def _study(trials: list[dict[str, Any]], parameters: list[str], objectives: list[str], full: float) -> Study:
    statuses = Counter(trial["status"] for trial in trials)
    if not statuses["ok"]:
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
        raise SearchFailed(f"No trial gave a usable model ({counts}). Check the objective, or narrow the space.")
    configurations: list[dict[str, Any]] = []
    rows = []
    for number, trial in enumerate(trials):
        if trial["config"] not in configurations:
            configurations.append(trial["config"])
        own = (number, configurations.index(trial["config"]), trial["budget"], trial["origin"], trial["status"])
        rows.append(
            dict(zip(_OWN_COLUMNS, own, strict=True)) | dict.fromkeys(parameters) | trial["config"] | trial["values"]
        )
    table = pd.DataFrame(rows)
    finished = table[(table.status == "ok") & np.isclose(table.budget, full)]
    front = finished[pareto_front(finished[objectives].to_numpy())].sort_values(objectives)
    if front.empty:
        reached = np.isclose(table.budget, full).any()
        cause = "Every trial at the full budget failed" if reached else "No trial has reached the full budget"
        warnings.warn(f"{cause} of {full:g}, so the front is empty. Run more than {len(table)} trials.", stacklevel=3)
    return Study(table, front, configurations, tuple(objectives))
