"""`learn_embedding`: from frozen features, an embedding that keeps the main label and little of a private one.

Weight decay makes what the main task does not need quiet, and then a little noise drowns it.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from tqdm import tqdm

from privtune.checks import whole
from privtune.errors import InputError, SearchFailed
from privtune.leakage import audit_inputs as inputs
from privtune.leakage import panel, splits
from privtune.leakage.auditing import audit
from privtune.leakage.report import Report
from privtune.leakage.reserves import Ridge
from privtune.leakage.risk import risk
from privtune.leakage.training import Network, is_collapsed
from privtune.models.mlp import projector
from privtune.models.training import fit, seeded

DECAYS = (1e-4, 1e-2, 3e-2, 1e-1)
NOISES = (0.0, 0.1, 0.3)  # in the embedding's own deviations. The first of each gives the plain network.
FORMAT = 1
_HIDDEN, _RATE, _BATCH = 256, 0.01, 100


class _Body(nn.Module):
    """Standardises features, embeds them and adds fresh noise, in eval mode too."""

    mean: Tensor
    scale: Tensor
    noise: Tensor

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.layers = projector(features, _HIDDEN, width)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("noise", torch.zeros(()))
        self.register_buffer("format", torch.tensor(FORMAT))

    def forward(self, features: Tensor) -> Tensor:
        z = self.layers((features.flatten(1).to(self.mean.dtype) - self.mean) * self.scale)
        return z + self.noise * torch.randn_like(z)


@dataclass(frozen=True)
class Embedding:
    """`model.embed(features)` is what may be released, and `model(features)` has a logit for each of `classes`.

    `report` and `accuracy` come from rows that trained and chose nothing. The `plain_` ones are those of the same
    network with hardly any decay and no noise. `trials` has all that was tried, as it looked when choosing.
    """

    model: Network
    classes: list[Any]
    report: Report
    accuracy: float
    plain_report: Report
    plain_accuracy: float
    trials: pd.DataFrame

    def __str__(self) -> str:
        chosen = self.trials[self.trials.chosen].iloc[0]
        return (
            f"With weight decay {chosen.decay:g} and noise {chosen.noise:g}, accuracy is {self.accuracy:.3f} and risk "
            f"{self.report.risk:.3f}. A plain network has {self.plain_accuracy:.3f} and {self.plain_report.risk:.3f}.\n"
            f"{self.report}"
        )


@torch.inference_mode(False)
def learn_embedding(
    features: Any,
    main: Any,
    private: Any,
    *,
    within: float = 0.02,
    width: int = 64,
    steps: int = 1200,
    subjects: Any = None,
    parts: Any = None,
    seed: int = 0,
) -> Embedding:
    """Train small networks on `features` [rows, d], take the least leaky `within` of the best accuracy, and audit it.

    Half of the rows train the networks, and the rest are split as `audit` does, with each of `subjects` on one
    side. `parts` fixes the split instead: "network", "train", "choose" or "report" for each row.
    """
    width, steps, seed = whole("width", width), whole("steps", steps), whole("seed", seed, 0)
    if not isinstance(within, Real) or not 0 <= float(within) < 1:
        raise InputError(f"within is a share of the rows, such as 0.02 for two points of accuracy, not {within!r}.")
    given = {"main labels": main, "private labels": private, "subjects": subjects, "parts": parts}
    inputs.check_indexes({"features": features} | given)
    table = inputs.table_of(features)
    x = inputs.load(table, np.arange(len(table)))
    secret, names = inputs.private_codes(private, len(x), "private labels")
    numbers, unsorted = inputs.codes(main, len(x), "main labels")
    order, classes = pd.factorize(unsorted, sort=True)
    people = None if subjects is None else inputs.codes(subjects, len(x), "subjects")[0]
    if parts is None:
        people = splits.copies(x, secret) if people is None else people
        parts = splits.split_with_network(secret, people, seed)
    parts = splits.checked(parts, len(x), people, ("network", *splits.PARTS))
    held, rows, labels = parts != "network", torch.from_numpy(x).float(), order[numbers]
    known, _, reporting = splits.masks(parts[held], secret[held], names)
    if len(np.unique(labels[~held])) < 2:
        raise InputError("The rows that train the network have fewer than two main classes. Check the main labels.")

    models, lines = [], []
    for decay, noise, model in _candidates(rows[~held], labels[~held], len(classes), width, steps, seed):
        with seeded(seed):
            z = model.embed(rows[held])
        answers, truth = model.classify(z), labels[held]
        usable = bool(z.isfinite().all()) and not is_collapsed(answers[~reporting], truth[~reporting])
        leak = _risk(z.numpy()[~reporting], secret[held][~reporting], known[~reporting], seed) if usable else np.nan
        models.append((model, z, answers == truth))
        lines.append((decay, noise, (answers == truth)[~reporting].mean(), leak))
    trials = pd.DataFrame(lines, columns=["decay", "noise", "accuracy", "risk"])
    best = _choose(trials, within)

    def judged(number: int) -> tuple[Report, float]:
        _, z, right = models[number]
        both = (
            pd.Series(values[held], name=each.name if isinstance(each, pd.Series) else None)
            for values, each in ((names[secret], private), (labels, main))
        )
        report = audit(z, *both, subjects=None if people is None else people[held], parts=parts[held], seed=seed)
        return report, float(right[reporting].mean())

    return Embedding(
        models[best][0], classes.tolist(), *judged(best), *judged(0), trials.assign(chosen=trials.index == best)
    )


def load_embedding(state: Mapping[str, Tensor]) -> Network:
    """The model of `learn_embedding` again, from its `state_dict()` alone."""
    try:
        if (version := int(state["body.format"])) > FORMAT:
            raise InputError(f"This embedding has format {version}, and we read up to {FORMAT}. Upgrade privtune.")
        model = _network(len(state["body.mean"]), *state["head.weight"].shape)
        model.load_state_dict(state)
    except (KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"Pass the whole state_dict() of a model from learn_embedding. This one fails: {error}"
        ) from None
    return model.eval()


def _network(features: int, classes: int, width: int) -> Network:
    return Network(_Body(features, width), nn.Linear(width, classes), None)


def _candidates(
    x: Tensor, labels: np.ndarray, classes: int, width: int, steps: int, seed: int
) -> Iterator[tuple[float, float, Network]]:
    """A network for each decay, with each amount of noise."""
    deviation, mean = torch.std_mean(x, dim=0)
    epochs = math.ceil(steps / math.ceil(len(x) / _BATCH))  # decay works by the step, so few rows need more epochs
    for decay in tqdm(DECAYS, "learning", unit="network", delay=20, leave=False):
        with seeded(seed):
            model: Any = _network(x.shape[1], classes, width)
            model.body.mean, model.body.scale = mean, torch.where(deviation > 0, 1 / deviation, 0)
            optimizer = torch.optim.Adam(model.parameters(), _RATE, weight_decay=decay, fused=True)
            fit(model.train(), x, labels, optimizer, epochs=epochs, batch_size=_BATCH, seed=seed, anneal=True)
            model.zero_grad()
            loudness = model.embed(x).var(dim=0).mean().sqrt()
        for noise in NOISES:
            model.body.noise = noise * loudness
            yield decay, noise, copy.deepcopy(model)


def _risk(z: np.ndarray, private: np.ndarray, known: np.ndarray, seed: int) -> float:
    """The highest on the other rows. Ridge joins the panel, whose whitening makes noise as loud as what it covers."""
    found = panel.guesses(z[known], private[known], z[~known], seed)
    found["ridge"] = Ridge(z, known, np.arange(len(z))).guesses(private)[~known]
    return max(risk(each, private[~known]) for each in found.values())


def _choose(trials: pd.DataFrame, within: float) -> int:
    usable = trials.dropna()
    if usable.empty:
        raise SearchFailed(
            "No network learnt the main labels from these features. Check that they are classes, not amounts, and "
            "that their rows are in the features' order."
        )
    return int(usable[usable.accuracy >= usable.accuracy.max() - within].risk.idxmin())
