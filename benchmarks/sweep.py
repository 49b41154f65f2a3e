"""One LCPS sweep of ResNet-26's normalisation layers, beside the plain one-pass loop."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import privtune as pt
from measure import Row, Settings, faster
from plain_loop import each, one_pass
from privtune.models import resnet26

TURNS = 30


def problem(width: int, count: int) -> tuple[pt.KeyParameters, Tensor, Tensor]:
    """Time does not depend on the pixels, so they are random."""
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return pt.KeyParameters(resnet26(width), "norm"), images, torch.arange(count) % 10


def likelihood(outputs: Tensor, labels: Tensor) -> Tensor:
    """Unlike accuracy, it shows any difference between the two sides."""
    return -functional.cross_entropy(outputs, labels)


def advance(search: pt.Search, score: Callable[[Tensor], Tensor], scores: list[float], until: float) -> None:
    while len(scores) < until:
        scores += search.tell(score(search.ask())).tolist()


def rows(settings: Settings) -> Iterator[Row]:
    width, count = (4, 2) if settings.small else (64, 16)
    keys, x, y = problem(width, count)
    builders = (
        lambda: pt.DataHolder(keys, x, y, metric=likelihood, digits=None, batch_stats=count),
        lambda: each(one_pass(keys, x, y, likelihood, batch_stats=True)),
    )
    set_up = [settings.timed(build) for build in builders]
    seconds, sides = [spent for spent, _ in set_up], [(pt.LCPS(keys), score, []) for _, score in set_up]
    queries = sum(pt.LCPS(keys).units)
    for turn in range(1, TURNS + 1):  # in turns, so that a machine whose speed drifts slows both alike
        for number, side in enumerate(sides):
            seconds[number] += settings.timed(partial(advance, *side, queries * turn / TURNS))[0]
    gap = max(abs(a - b) for a, b in zip(sides[0][2], sides[1][2], strict=True))
    yield faster(
        f"One LCPS sweep of ResNet-26 at width {width}: {queries} queries on {count} images",
        "The plain one-pass loop",
        *seconds,
        2.5,
        f"LCPS: the two sides' scores differ by at most {gap:.1e}.",
    )
