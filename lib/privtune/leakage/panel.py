"""The audit's three standing adversaries. All see whitened embeddings, in which no direction is louder than another."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from privtune.leakage.risk import risk
from privtune.models.training import fit, predict, seeded

Guesser = Callable[[np.ndarray], np.ndarray]
_ROWS_PER_DIRECTION = 4
_BINS = 255


def guesses(known: np.ndarray, labels: np.ndarray, unseen: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Each adversary's guesses for the `unseen` embeddings, after it has learnt from the `known` ones."""
    return dict(in_turn(known, labels, unseen, seed))


def in_turn(known: np.ndarray, labels: np.ndarray, unseen: np.ndarray, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Each adversary's name and guesses, as it finishes."""
    whiten = whitener(known)
    z, asked = whiten(known), whiten(unseen)
    del known, unseen
    yield "probe", probe(z, labels)(asked)
    yield "MLP", perceptron(z, labels, seed)(asked)
    yield "trees", trees(z, labels, seed)(asked)


def whitener(x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The affine map under which `x` has unit covariance.

    Few rows cannot tell many directions apart, so it keeps at most one for every four rows, the strongest.
    """
    x = x.astype(np.float64)
    mean, deviation = x.mean(axis=0), x.std(axis=0)
    scale = 1 / np.where(deviation > 1e-12 * np.abs(mean), deviation, np.inf)
    x -= mean
    x *= scale
    if len(x) >= x.shape[1]:
        variances, directions = np.linalg.eigh(x.T @ x / len(x))
        variances, directions = variances[::-1], directions[:, ::-1]
    else:
        _, singular, transposed = np.linalg.svd(x, full_matrices=False)
        variances, directions = singular**2 / len(x), transposed.T
    kept = max(1, min(int((variances > 1e-14 * variances[0]).sum()), len(x) // _ROWS_PER_DIRECTION))
    matrix = scale[:, None] * directions[:, :kept] / np.sqrt(variances[:kept].clip(min=1e-300))
    # A unit that is almost never active would otherwise give enormous values on unseen rows.
    return lambda rows: ((rows - mean) @ matrix).clip(-10, 10)


def probe(z: np.ndarray, labels: np.ndarray) -> Guesser:
    """The closed-form adversary: a linear discriminant with equal priors, which balanced accuracy calls for."""
    classes, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)  # some may be absent
    means = _class_means(z, labels)
    residuals = z - means[labels]
    weights = np.linalg.solve(residuals.T @ residuals / len(z) + 1e-4 * np.eye(z.shape[1]), means.T)
    # A mean of few rows seems further out than it is, which would push the boundary into its class.
    offsets = (z.shape[1] / counts - (means.T * weights).sum(axis=0)) / 2
    return lambda rows: classes[(rows @ weights + offsets).argmax(axis=1)]


def perceptron(z: np.ndarray, labels: np.ndarray, seed: int) -> Guesser:
    """A small MLP with a class-weighted loss, stopped where it does best on a fifth of its rows.

    Stopping on the choosing rows would give it many tries there, and the others one each.
    """
    aside = np.isin(np.arange(len(z)), np.argsort(labels, kind="stable")[::5])
    held, held_labels, z, labels = z[aside], labels[aside], z[~aside], labels[~aside]
    with seeded(seed):
        model = nn.Sequential(
            nn.Linear(z.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, labels.max() + 1)
        )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1, fused=True)
    loss = partial(functional.cross_entropy, weight=torch.from_numpy(1 / np.bincount(labels)).float())
    x, best, highest = torch.from_numpy(z).float(), model, -1.0

    def guess(network: nn.Module, rows: np.ndarray) -> np.ndarray:
        return predict(network, rows, batch_size=4096).argmax(dim=1).numpy()

    for stretch in range(20):  # each of at least 40 steps
        fit(
            model,
            x,
            labels,
            optimizer,
            epochs=max(1, min(40, 5120 // len(z))),
            batch_size=128,
            seed=seed + stretch,
            loss=loss,
        )
        if (found := risk(guess(model, held), held_labels)) > highest:
            best, highest = copy.deepcopy(model), found
    return partial(guess, best)


def trees(z: np.ndarray, labels: np.ndarray, seed: int) -> Guesser:
    """Boosted trees, on the directions in which the classes' means or spreads differ most.

    Trees cut along axes, so on the embedding's own they would depend on its rotation. Half the rows pick the
    directions and the other half grow the trees, which would otherwise trust directions that are only noise.
    """
    order = np.argsort(labels, kind="stable")
    picking, growing = order[::2], order[1::2]
    directions = _telling_directions(z[picking], labels[picking])
    guess = boosted(z[growing] @ directions, labels[growing], 8, seed)
    return lambda rows: guess(rows @ directions)


def boosted(x: np.ndarray, labels: np.ndarray, leaves: int, seed: int) -> Guesser:
    """Class-weighted boosted trees, on columns that are binned here: scikit-learn bins weighted rows very slowly."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.utils.class_weight import compute_sample_weight

    weights = compute_sample_weight("balanced", labels)
    edges = [_bin_edges(column, weights) for column in x.T.astype(np.float64)]

    def binned(rows: np.ndarray) -> np.ndarray:
        return np.stack([np.searchsorted(each, column) for each, column in zip(edges, rows.T, strict=True)], axis=1)

    model = HistGradientBoostingClassifier(
        max_iter=60, max_leaf_nodes=leaves, l2_regularization=1.0, early_stopping=False, random_state=seed
    )
    model.fit(binned(x), labels, weights)
    return lambda rows: model.predict(binned(rows))


def _bin_edges(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted percentiles, or the midpoints of a few distinct values."""
    if len(distinct := np.unique(column)) <= _BINS:
        return (distinct[:-1] + distinct[1:]) / 2
    order = np.argsort(column)
    column, below = column[order], np.cumsum(weights[order])
    ranks = np.linspace(0, 100, _BINS + 1)[1:-1] / 100 * below[-1]
    at = np.searchsorted(below, ranks)
    tied = below[at] - ranks <= np.finfo(float).eps
    return np.unique((column[at] + column[at + tied]) / 2)


def _class_means(z: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.stack([z[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


def _telling_directions(z: np.ndarray, labels: np.ndarray, spreads: int = 8) -> np.ndarray:
    """The span of the class means, and the top directions of sliced average variance estimation."""
    means = _class_means(z, labels)
    residuals = z - means[labels]
    pooled, differences = residuals.T @ residuals / len(z), np.zeros((z.shape[1],) * 2)
    for label in range(len(means)):
        own = residuals[labels == label]
        gap = own.T @ own / len(own) - pooled
        differences += len(own) * gap @ gap
    between = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[2][: len(means) - 1]
    return np.concatenate([between.T, np.linalg.eigh(differences)[1][:, -spreads:]], axis=1)
