"""Generated embeddings whose Bayes risk is known. Each has a twin, the same but for the leak."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy import stats


@dataclass(frozen=True)
class Case:
    x: np.ndarray
    private: np.ndarray
    bayes: float | None
    subjects: np.ndarray | None = None


def shifted(
    rng: Generator, leak: bool, rows: int, width: int, distance: float, share: float = 0.5, columns: int | None = None
) -> Case:
    """Unit Gaussians `distance` apart, along a random direction or evenly in the first `columns`."""
    private, x = (rng.random(rows) < share).astype(int), rng.normal(size=(rows, width))
    direction = rng.normal(size=width) if columns is None else np.arange(width) < columns
    x += leak * distance * np.outer(private, direction / np.linalg.norm(direction))
    return Case(x, private, stats.norm.cdf(leak * distance / 2) - 0.5)


def quiet(rng: Generator, leak: bool, rows: int, width: int, distance: float) -> Case:
    """Two fifths of the directions are 100 times as loud as the leak's, and a rotation mixes them into every column."""
    loud = 2 * width // 5
    case = shifted(rng, leak, rows, width - loud, distance)
    x = np.hstack([case.x, 100 * rng.normal(size=(rows, loud))])
    return replace(case, x=x @ stats.ortho_group.rvs(width, random_state=rng))


def stretched(rng: Generator, leak: bool, rows: int, width: int, columns: int, factor: float) -> Case:
    """One class is more spread out in the first `columns`, so their squared length is the best test."""
    case = shifted(rng, False, rows, width, 0)
    case.x[:, :columns] *= np.where(leak * case.private, factor, 1)[:, None]
    cut = 2 * columns * np.log(factor) / (1 - factor**-2)
    return replace(case, bayes=leak * (stats.chi2.cdf(cut, columns) - stats.chi2.cdf(cut / factor**2, columns)) / 2)


def exclusive_or(rng: Generator, leak: bool) -> Case:
    x, wrong = rng.normal(size=(2000, 10)), 0.15 if leak else 0.5
    private = (x[:, 0] * x[:, 1] > 0) ^ (rng.random(len(x)) < wrong)
    return Case(x @ stats.ortho_group.rvs(10, random_state=rng), private.astype(int), 0.5 - wrong)


def minority(rng: Generator, leak: bool) -> Case:
    """Four classes are alike, and a fifth of 4% stands apart."""
    private, x = rng.choice(5, 2000, p=[0.24] * 4 + [0.04]), rng.normal(size=(2000, 16))
    x[private == 4] += leak  # 4 apart, over 16 columns
    return Case(x, private, (2 * stats.norm.cdf(2 * leak) - 1) / 5)


def clustered(rng: Generator, leak: bool, people: int, each: int, distance: float) -> Case:
    """Four fifths of the variance is the person's."""
    case, who = shifted(rng, leak, people, 16, distance / 0.8**0.5), np.repeat(np.arange(people), each)
    x = 0.8**0.5 * case.x[who] + 0.2**0.5 * rng.normal(size=(len(who), 16))
    return Case(x, case.private[who], stats.norm.cdf(leak * distance / 2) - 0.5, who)


def repeated(rng: Generator, leak: bool) -> Case:
    case = shifted(rng, leak, 500, 32, 1.5)
    return Case(np.tile(case.x, (4, 1)), np.tile(case.private, 4), case.bayes)


def extreme(rng: Generator, leak: bool) -> Case:
    case = shifted(rng, leak, 2000, 16, 1.5)
    case.x[::50] = 1e6 * rng.normal(size=(40, 16))
    return replace(case, bayes=0.98 * case.bayes)


CASES: dict[str, Callable[[Generator, bool], Case]] = {
    "plain": partial(shifted, rows=2000, width=32, distance=1),
    "faint": partial(shifted, rows=3000, width=16, distance=0.6),
    "quiet": partial(quiet, rows=2000, width=64, distance=1.5),
    "quiet and wide": partial(quiet, rows=1000, width=384, distance=3),
    "wide": partial(shifted, rows=1500, width=256, distance=1.2),
    "more values than rows": partial(shifted, rows=400, width=768, distance=3),
    "sparse": partial(shifted, rows=600, width=384, distance=1.5, columns=3),
    "sparse spread": partial(stretched, rows=2600, width=100, columns=1, factor=3),
    "shells": partial(stretched, rows=2000, width=8, columns=8, factor=1.5),
    "rotated exclusive or": exclusive_or,
    "rare class, 3%": partial(shifted, rows=4000, width=32, distance=2, share=0.03),
    "exposed minority": minority,
    "200 subjects": partial(clustered, people=200, each=10, distance=1.5),
    "20 subjects": partial(clustered, people=20, each=30, distance=4),
    "repeated rows": repeated,
    "extreme rows": extreme,
}
