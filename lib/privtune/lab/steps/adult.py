"""The Adult source networks, and the splits of the target rows."""

from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import PositiveInt

from privtune.data.adult import Domain, domains
from privtune.errors import InputError
from privtune.feedback.keys import KeyParameters
from privtune.lab.handles import DataHandle, Weights
from privtune.lab.sizes import Sizes, setting
from privtune.models import fit, mlp, predict, seeded

WIDTH = 80


class AdultSizes(Sizes):
    epochs: tuple[PositiveInt, PositiveInt] = setting((400, 20), "the long pre-training, and the short one")
    networks: int = setting(4, "source networks of each kind", least=2)
    queries: int = setting(1000, "the budget of a search", least=10)

    QUICK: ClassVar = {"epochs": (8, 2), "networks": 2, "queries": 100}
    SCALE: ClassVar = "all of Adult; {networks} source networks; {queries:,} queries"

    def check(self) -> None:
        if self.epochs[0] == self.epochs[1]:
            raise InputError(f"The size 'epochs' is {self.epochs}. Give two different numbers, to compare them.")


def pretrain(data: DataHandle, epochs: int, network: int, device: torch.device) -> dict[str, Any]:
    """Train on the United States rows, with `network` as the seed, and predict for every target row."""
    source, target = _domains(data)
    with seeded(network):
        model = mlp(source.x.shape[1], WIDTH).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, fused=True)
    fit(model, source.x, source.y, optimizer, epochs=epochs, batch_size=1024, seed=network)
    at_home, abroad = (predict(model.eval(), domain.x)[:, 0] > 0 for domain in (source, target))
    return {
        "source_accuracy": 100 * (at_home == source.y).double().mean(),
        "predicted": abroad,
        "rich": target.y.bool(),
        "male": target.male,
        "weights": model.state_dict(),
    }


def last_layer_and_target(data: DataHandle, weights: Weights, device: torch.device) -> tuple[KeyParameters, Domain]:
    target = _domains(data)[1]
    return KeyParameters(weights.load_into(mlp(target.x.shape[1], WIDTH)).to(device), "last"), target


def split(rows: int, seed: int, share: float = 0.5, fixed_holdout: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the support and holdout rows. A larger `share` of support contains every smaller one.

    With `fixed_holdout`, every fourth row is the holdout for all seeds, and `share` is of the other rows.
    """
    reserved = (np.arange(rows) % 4 == 0) & fixed_holdout
    order = np.random.default_rng(seed).permutation(np.flatnonzero(~reserved))
    support = np.isin(np.arange(rows), order[: round(share * len(order))])
    return support, reserved if fixed_holdout else ~support


@lru_cache(maxsize=1)
def _domains(data: DataHandle) -> tuple[Domain, Domain]:
    return domains(data.load())
