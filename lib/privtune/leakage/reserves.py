"""Two more adversaries, for what whitening loses: a quiet direction among many, and a leak in a few columns."""

import numpy as np

from privtune.leakage.panel import Guesser, boosted, probe

FOLDS, PENALTIES = 5, 16
_MOST_COLUMNS, _BINS = 32, 8


class Ridge:
    """Ridge regression on every direction of `x`, however many, cross-validated over the `known` rows' subjects.

    The decompositions need no labels, so each further set of labels is cheap.
    """

    def __init__(self, x: np.ndarray, known: np.ndarray, people: np.ndarray) -> None:
        self.z, self.variances = _principal_components(x)
        self.known, self.width = known, x.shape[1]
        fold = np.unique(people[known], return_inverse=True)[1] % FOLDS
        self._folds = [np.flatnonzero(known)[fold == each] for each in np.unique(fold)]
        self._means, self._spectra = [], []
        gram, total = sum(self.z[rows].T @ self.z[rows] for rows in self._folds), known @ self.z
        for rows in self._folds:
            held, count = self.z[rows], known.sum() - len(rows)
            self._means.append(mean := (total - held.sum(axis=0)) / count)
            self._spectra.append(np.linalg.eigh(gram - held.T @ held - count * np.outer(mean, mean)))
        self._penalties = known.sum() * np.geomspace(self.variances.min() / 10, self.variances.max() * 30, PENALTIES)

    def guesses(self, labels: np.ndarray) -> np.ndarray:
        """A guess for every row. Only known rows' labels are read, and each of those is scored with its fold out."""
        counts = np.bincount(labels[self.known])
        targets = np.zeros((len(labels), len(counts)))
        targets[self.known, labels[self.known]] = counts[labels[self.known]] ** -0.5
        products, errors, paths = self.z.T @ targets, np.zeros(PENALTIES), []
        for rows, mean, (values, vectors) in zip(self._folds, self._means, self._spectra, strict=True):
            held, total = self.z[rows], targets.sum(axis=0) - targets[rows].sum(axis=0)
            rotated = vectors.T @ (products - held.T @ targets[rows] - np.outer(mean, total))
            shrunk = rotated[:, None] / (values.clip(min=0)[:, None] + self._penalties)[..., None]
            paths.append(path := vectors @ shrunk.reshape(len(values), -1))
            wanted = targets[rows] - total / (self.known.sum() - len(rows))
            errors += (((held @ path - mean @ path).reshape(len(rows), PENALTIES, -1) - wanted[:, None]) ** 2).sum(
                (0, 2)
            )
        weights = [path.reshape(len(path), PENALTIES, -1)[:, errors.argmin(), 1:] for path in paths]
        offsets = [mean @ each for mean, each in zip(self._means, weights, strict=True)]
        scores = self.z @ np.mean(weights, axis=0) - np.mean(offsets, axis=0)
        for rows, each, offset in zip(self._folds, weights, offsets, strict=True):
            scores[rows] = self.z[rows] @ each - offset
        # Shrunken scores favour large classes, so the boundaries are drawn afresh among the held-out ones.
        scores /= scores[self.known].std(axis=0).clip(min=1e-300)
        return probe(scores[self.known], labels[self.known])(scores)


def _principal_components(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standardised rows in their own axes, of which there are no more than rows, and each axis's variance."""
    z = x.astype(np.float64)
    mean, deviation = z.mean(axis=0), z.std(axis=0)
    z -= mean
    z /= np.where(deviation > 1e-12 * np.abs(mean), deviation, np.inf)
    tall = len(z) >= z.shape[1]
    values, vectors = np.linalg.eigh(z.T @ z if tall else z @ z.T)
    if not (kept := values > 1e-13 * values[-1]).any():
        return np.zeros((len(z), 1)), np.ones(1)
    return z @ vectors[:, kept] if tall else vectors[:, kept] * np.sqrt(values[kept]), values[kept] / len(z)


def column_trees(x: np.ndarray, labels: np.ndarray, seed: int) -> Guesser:
    """Boosted trees on the embedding's own columns: all of a few, or else those that tell most alone."""
    columns = np.arange(x.shape[1])
    if len(columns) > _MOST_COLUMNS:
        chances = _chances(x, labels)
        columns = chances.argsort()[: np.clip((chances < 0.5 / len(columns)).sum(), 2, _MOST_COLUMNS)]
    guess = boosted(x[:, columns], labels, 8, seed)
    return lambda rows: guess(rows[:, columns])


def _chances(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each column's p-value for a difference between the classes: in its mean, or anywhere in its histogram."""
    from scipy.special import chdtrc

    members = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    counts = members.sum(axis=0, dtype=float)[:, None]
    bins = np.zeros(x.shape, np.uint8)
    for edge in np.quantile(x, np.arange(1, _BINS) / _BINS, axis=0):
        bins += x > edge
    seen = np.stack([members.T @ (bins == each) for each in range(_BINS)])  # [bins, classes, columns]
    expected = seen.sum(axis=1, keepdims=True) * counts / len(x)
    shape = ((seen - expected) ** 2 / expected.clip(min=1e-9)).sum(axis=(0, 1))
    drift = (np.tensordot(np.arange(_BINS), seen - expected, 1) ** 2 / counts).sum(axis=0) / bins.var(axis=0).clip(1e-9)
    filled = seen.any(axis=1).sum(axis=0).clip(min=2)
    return np.minimum(chdtrc((filled - 1) * (len(counts) - 1), shape), chdtrc(len(counts) - 1, drift))
