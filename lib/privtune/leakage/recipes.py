"""Table 1 of the leakage paper: the hyper-parameters that are searched, and what they mean."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from ConfigSpace import Categorical, ConfigurationSpace, EqualsCondition, Float, OrdinalHyperparameter
from torch import Tensor, nn
from torch.nn import functional

from privtune.exact import Exact
from privtune.models.heads import HEADS

LOSSES = ("cross-entropy", "focal")
RATES = {"Adam": (1e-5, 1e-1), "SGD": (1e-4, 1.0)}


@dataclass(frozen=True)
class Recipe:
    """How to train a network. The defaults are what the four-parameter searches of Fig. 4 hold fixed."""

    batch_size: int
    loss: str
    optimizer: str
    learning_rate: float
    weight_decay: float = 1e-3
    head: str = "Linear"

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Recipe":
        """From a configuration of `table_1`, in which each optimiser has a rate of its own."""
        exact: dict[str, Any] = {name: Exact(v) if isinstance(v, float) else v for name, v in config.items()}
        return cls(**{"learning_rate" if name.endswith("_rate") else name: value for name, value in exact.items()})

    def new_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Decay is coupled to the gradient, as in the authors' code."""
        if self.optimizer == "Adam":
            return torch.optim.Adam(model.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True)
        return torch.optim.SGD(model.parameters(), self.learning_rate, 0.9, weight_decay=self.weight_decay, fused=True)

    def loss_of(self, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
        losses = functional.cross_entropy(logits, labels, reduction="none")
        if self.loss == "focal":  # each row by its own confidence, with gamma = 2
            losses = (1 - (-losses).exp()) ** 2 * losses
        return (losses if class_weights is None else losses * class_weights[labels]).mean()


RECIPE_FIELDS = [field.name for field in fields(Recipe)]


def table_1(*, four: bool = False) -> ConfigurationSpace:
    """The paper's search space. With `four`, the head and the weight decay are left out."""
    space, optimizer = ConfigurationSpace(), Categorical("optimizer", list(RATES))
    space.add(_batch_size(), Categorical("loss", LOSSES), optimizer)
    for name, bounds in RATES.items():
        rate = Float(f"{name.lower()}_rate", bounds, log=True)
        space.add(rate, EqualsCondition(rate, optimizer, name))
    if not four:
        space.add(Categorical("head", HEADS), Float("weight_decay", (1e-6, 1e-1), log=True))
    return space


def adversary_space() -> ConfigurationSpace:
    """Section 4.1.2's: rate, batch size, loss and head. The paper names no optimiser, so it is Adam without decay."""
    space = ConfigurationSpace({"optimizer": "Adam", "weight_decay": 0.0})
    space.add(
        _batch_size(),
        Categorical("loss", LOSSES),
        Categorical("head", HEADS),
        Float("adam_rate", RATES["Adam"], log=True),
    )
    return space


def random_recipes(space: ConfigurationSpace, count: int, seed: int) -> list[Recipe]:
    """The first `count` of a series that depends on the seed alone."""
    space.seed(seed)
    configs = (space.sample_configuration() for _ in range(count))
    return [Recipe.of({name: getattr(v, "item", lambda v=v: v)() for name, v in config.items()}) for config in configs]


def _batch_size() -> OrdinalHyperparameter:
    return OrdinalHyperparameter("batch_size", list(range(30, 101, 5)))
