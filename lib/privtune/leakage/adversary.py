"""The paper's adversary (section 4.1.2): a head on raw embeddings, with its hyper-parameters found by SMAC."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from privtune.errors import TrialFailed
from privtune.leakage.pareto import pareto_search
from privtune.leakage.recipes import Recipe, adversary_space
from privtune.leakage.risk import risk
from privtune.leakage.training import trained_head
from privtune.models.training import predict


@dataclass(frozen=True)
class Adversary:
    """Trains on `embeddings` and their `private` labels. `hidden` is the width of a Linear head."""

    embeddings: Tensor
    private: Tensor
    hidden: int
    seed: int

    def guess(self, recipe: Recipe, epochs: int, unseen: Tensor) -> np.ndarray:
        """Train from scratch, with a class-weighted loss, and guess the private label of `unseen` embeddings."""
        model = trained_head(self.embeddings, self.private, recipe, epochs, self.hidden, self.seed, balanced=True)
        logits = predict(model, unseen, batch_size=4096)
        if not logits.isfinite().all():  # its guesses would pass for perfect privacy
            raise TrialFailed("adversary diverged")
        return logits.argmax(dim=1).numpy()

    def search(self, choosing: Tensor, labels: np.ndarray, trials: int, budgets: tuple[int, int]) -> Recipe:
        """The recipe of the usable trial with the highest risk on the `choosing` embeddings, at the longest budget."""

        def objective(config: dict, epochs: int) -> float:
            return -risk(self.guess(Recipe.of(config), epochs, choosing), labels)

        study = pareto_search(objective, adversary_space(), trials, budgets, self.seed, objectives=["cost"])
        best = study.trials[study.trials.status == "ok"].sort_values(["budget", "cost"], ascending=[False, True])
        return Recipe.of(study.configurations[best.configuration.iloc[0]])
