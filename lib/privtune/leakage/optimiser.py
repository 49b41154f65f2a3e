"""SMAC3, set up so that the same answers always lead to the same next trial."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ConfigSpace import Configuration, ConfigurationSpace
from smac import MultiFidelityFacade, Scenario
from smac.acquisition.maximizer import RandomSearch
from smac.main.config_selector import ConfigSelector
from smac.main.exceptions import ConfigurationSpaceExhaustedException
from smac.model.random_forest import RandomForest
from smac.multi_objective.parego import ParEGO
from smac.runhistory import StatusType, TrialValue

_INITIAL = 5  # random configurations; SMAC's default would fill a short search with them
_CANDIDATES = 2000


class _SortedRandomSearch(RandomSearch):
    """SMAC's local search depends on PYTHONHASHSEED, so a resumed search would leave the unbroken one's path."""

    def _maximize(self, previous_configs: list[Configuration], n_points: int, _sorted: bool = True) -> Any:
        return super()._maximize(previous_configs, n_points, _sorted=True)


class Optimiser:
    """Hyperband with a random-forest surrogate, and ParEGO for several objectives. One trial is out at a time."""

    def __init__(
        self,
        space: ConfigurationSpace,
        objectives: Sequence[str],
        budgets: Sequence[float],
        eta: int,
        seed: int,
        scratch: Path,
    ) -> None:
        space, several = copy.deepcopy(space), len(objectives) > 1
        scenario = Scenario(
            space,
            objectives=list(objectives) if several else objectives[0],
            deterministic=True,
            min_budget=budgets[0],
            max_budget=budgets[1],
            n_trials=10**6,  # the caller counts them, so a longer search begins as a shorter one did
            seed=seed,
            output_directory=scratch,
        )
        self._facade = MultiFidelityFacade(
            scenario,
            # The facade's own forest, but without room for a million leaves, which makes it several times slower.
            model=RandomForest(
                space,
                log_y=True,
                n_trees=10,
                ratio_features=1.0,
                min_samples_split=2,
                min_samples_leaf=1,
                max_leaf_nodes=1024,
                n_jobs=1,
                seed=seed,
            ),
            acquisition_maximizer=_SortedRandomSearch(space, challengers=_CANDIDATES, seed=seed),
            initial_design=MultiFidelityFacade.get_initial_design(scenario, n_configs=_INITIAL),
            # The default selection fails an assertion with two objectives.
            intensifier=MultiFidelityFacade.get_intensifier(scenario, eta=eta, incumbent_selection="highest_budget"),
            multi_objective_algorithm=ParEGO(scenario, seed=seed) if several else None,
            # A surrogate fitted to a budget with a single trial would know nothing.
            config_selector=ConfigSelector(scenario, retrain_after=4, min_trials=4),
            logging_level=False,
            overwrite=True,
        )
        # The facade rewinds the space's generator after the initial design, whose first draw would then come again.
        space.seed(seed + 2**20)

    def ask(self) -> tuple[dict[str, Any], float, str] | None:
        """The next trial's active parameters, budget and origin, or None once a finite space is used up."""
        try:
            self._asked = self._facade.ask()
        except (ConfigurationSpaceExhaustedException, StopIteration):
            return None
        config = {name: v.item() if isinstance(v, np.generic) else v for name, v in self._asked.config.items()}
        origin = "surrogate" if "(sorted)" in (self._asked.config.origin or "") else "random"
        return config, float(self._asked.budget or 0), origin

    def tell(self, costs: list[float], *, usable: bool) -> None:
        status = StatusType.SUCCESS if usable else StatusType.CRASHED
        self._facade.tell(self._asked, TrialValue(costs if len(costs) > 1 else costs[0], status=status), save=False)
