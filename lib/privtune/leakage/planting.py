"""The audit's test of itself: plant leaks in the very rows given, and see how small a one is still found."""

import numpy as np

from privtune.leakage.panel import probe
from privtune.leakage.reserves import Ridge
from privtune.leakage.risk import risk, risk_interval

TRIALS, MISSES = 10, 2  # a leak counts as found if no more of the trials miss it
_HALVINGS = 6


def detectable(ridge: Ridge, labels: np.ndarray, people: np.ndarray, seed: int) -> float:
    """The Bayes risk of the smallest planted leak that `ridge` finds, or that of certainty if it finds none.

    The embeddings stay as they are. The labels are dealt out again, in the order of a noisy copy of one random
    direction, so class sizes, subjects and the split are the real ones.
    """
    rng, tested = np.random.default_rng(seed), ~ridge.known
    # Quiet directions count as much as loud ones, but for those that are quiet only because rows are few.
    damping = np.median(ridge.variances) * ridge.width / len(labels)
    directions = (rng.normal(size=(TRIALS, len(ridge.variances))) / np.sqrt(ridge.variances + damping)) @ ridge.z.T
    noises = rng.normal(size=(TRIALS, people.max() + 1))

    def size_if_found(correlation: float) -> float | None:
        sizes, misses = [], 0
        for direction, noise in zip(directions, noises, strict=True):
            own = _standard(np.bincount(people, direction) / np.bincount(people))
            order = np.argsort((correlation * own + np.sqrt(1 - correlation**2) * noise)[people], kind="stable")
            planted = np.empty_like(labels)
            for side in (ridge.known, tested):
                planted[order[side[order]]] = np.sort(labels[side])
            misses += risk_interval(ridge.guesses(planted)[tested], planted[tested], people[tested])[0] <= 0
            if misses > MISSES:
                return None
            told = _standard(direction)[:, None]  # the best adversary is one that is told the direction
            sizes.append(risk(probe(told, planted)(told), planted))
        return float(np.mean(sizes))

    missed, found, smallest = 0.01, 1.0, 1 - 1 / (int(labels.max()) + 1)
    for _ in range(_HALVINGS):
        middle = (missed * found) ** 0.5
        if (size := size_if_found(middle)) is None:
            missed = middle
        else:
            found, smallest = middle, size
    return smallest


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1)
