"""Risk: an adversary's balanced accuracy, minus the 1/K that guessing would get."""

import numpy as np


def balanced_accuracy(guesses: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([(guesses[labels == label] == label).mean() for label in np.unique(labels)]))


def risk(guesses: np.ndarray, labels: np.ndarray) -> float:
    return balanced_accuracy(guesses, labels) - 1 / len(np.unique(labels))


def risk_interval(guesses: np.ndarray, labels: np.ndarray, subjects: np.ndarray | None = None) -> tuple[float, float]:
    """A 95% interval over the rows, or over `subjects` where one person has several."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    right = guesses == labels
    found = np.bincount(classes, right)
    # One more success and one more failure a class keep the interval open at a recall of 0 or 1.
    smoothed = (found + 1) / (counts + 2)
    variance = (smoothed * (1 - smoothed) / (counts + 2)).sum()
    if subjects is not None:
        influence = (right - (found / counts)[classes]) / counts[classes]
        variance = max(variance, (np.bincount(np.unique(subjects, return_inverse=True)[1], influence) ** 2).sum())
    centre, margin, chance = risk(guesses, labels), 1.96 * variance**0.5 / len(counts), 1 / len(counts)
    return float(max(centre - margin, -chance)), float(min(centre + margin, 1 - chance))


def floor(main: np.ndarray, private: np.ndarray, known: np.ndarray, tested: np.ndarray) -> float:
    """The risk on the `tested` rows of guessing from the true main label alone, as learnt from the `known` rows."""
    table = np.zeros((main.max() + 1, private.max() + 1))
    np.add.at(table, (main[known], private[known]), 1)
    return risk((table / table.sum(axis=0).clip(min=1)).argmax(axis=1)[main[tested]], private[tested])
