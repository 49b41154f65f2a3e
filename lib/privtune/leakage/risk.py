"""Risk: an adversary's balanced accuracy, minus the 1/K that guessing would get."""

import numpy as np

_MANY = 50  # degrees of freedom, past which Student's t is taken as normal


def balanced_accuracy(guesses: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean([(guesses[labels == label] == label).mean() for label in np.unique(labels)]))


def risk(guesses: np.ndarray, labels: np.ndarray) -> float:
    return balanced_accuracy(guesses, labels) - 1 / len(np.unique(labels))


def risk_interval(guesses: np.ndarray, labels: np.ndarray, subjects: np.ndarray | None = None) -> tuple[float, float]:
    """A 95% interval over the rows, or over `subjects` where one person has several."""
    names, classes = np.unique(labels, return_inverse=True)
    chance, centre = 1 / len(names), risk(guesses, labels)
    margin = _margin(guesses == labels, classes, np.full(len(names), chance), subjects, 0.025)
    return max(centre - margin, -chance), min(centre + margin, 1 - chance)


def class_risk(
    guesses: np.ndarray, labels: np.ndarray, label: int, subjects: np.ndarray | None = None, tail: float = 0.025
) -> tuple[float, float, float]:
    """One class's risk, and the ends of an interval that misses on each side with probability `tail`.

    It is the class's recall, minus how often it is guessed for a row of a random class. So always guessing it
    earns nothing, and the mean over the classes is `risk`.
    """
    names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    hits, weights = guesses == label, (names == label) - 1 / len(names)
    centre = float(weights @ (np.bincount(classes, hits) / counts))
    margin, most = _margin(hits, classes, weights, subjects, tail), 1 - 1 / len(names)
    return centre, max(centre - margin, -most), min(centre + margin, most)


def _margin(
    hits: np.ndarray, classes: np.ndarray, weights: np.ndarray, subjects: np.ndarray | None, tail: float
) -> float:
    """Half the interval of a weighted sum of each class's rate of `hits`. Subjects are independent, and rows not."""
    from scipy.special import ndtri, stdtrit

    people = np.arange(len(hits)) if subjects is None else np.unique(subjects, return_inverse=True)[1]
    pairs, pair = np.unique(people * len(weights) + classes, return_inverse=True)
    person, kind = np.divmod(pairs, len(weights))  # of each pair of a subject and a class
    sizes, found = np.bincount(pair), np.bincount(pair, hits)
    rows = np.bincount(kind, sizes)
    usual = np.bincount(kind, sizes**2) / rows  # the size of a random row's subject
    if (freedom := rows / usual - 1).min() <= 0:
        return np.inf
    # One more subject who is all hits, and one who is all misses, keep the interval open at a rate of 0 or 1.
    rate, scale = (np.bincount(kind, found) + usual) / (rows + 2 * usual), weights / (rows + 2 * usual)
    influence = scale[kind] * (found - sizes * rate[kind])
    added = (scale * usual) ** 2 * (rate**2 + (1 - rate) ** 2)
    by_class = np.bincount(kind, influence**2) + added
    variance = max(by_class.sum(), (np.bincount(person, influence) ** 2).sum() + added.sum())
    degrees = by_class.sum() ** 2 / (by_class**2 / freedom).sum()  # Welch and Satterthwaite's
    quantile = stdtrit(degrees, 1 - tail) if degrees < _MANY else round(ndtri(1 - tail), 2)
    return float(quantile * variance**0.5)


def floor(main: np.ndarray, private: np.ndarray, known: np.ndarray, tested: np.ndarray) -> float:
    """The risk on the `tested` rows of guessing from the true main label alone, as learnt from the `known` rows."""
    table = np.zeros((main.max() + 1, private.max() + 1))
    np.add.at(table, (main[known], private[known]), 1)
    return risk((table / table.sum(axis=0).clip(min=1)).argmax(axis=1)[main[tested]], private[tested])
