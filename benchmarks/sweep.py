"""One LCPS sweep of ResNet-26's normalisation layers, beside the plain one-pass loop."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import privtune as pt
from measure import Row, Settings, faster
from plain_loop import accuracy, each, one_pass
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
        lambda: each(one_pass(keys, x, y, likelihood, batch_stats=count)),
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


def whole_pass_rows(settings: Settings) -> Iterator[Row]:
    """Candidates that differ in the first layer leave nothing to reuse, so this shows the holder's overhead."""
    width, count, batch, turns = (4, 4, 2, 1) if settings.small else (8, 1000, 200, 10)
    keys, x, y = problem(width, count)
    holder = pt.DataHolder(keys, x, y, digits=None, batch_stats=batch)
    sides, search = (holder, each(one_pass(keys, x, y, accuracy, batch_stats=batch))), pt.PPS(keys, batch_size=2)
    rounds = []
    for _ in range(1 + turns):  # the first warms up
        rounds.append([settings.timed(partial(side, search.ask())) for side in sides])
        search.tell(rounds[-1][0][1])
    ours, theirs = (statistics.median(timed[side][0] for timed in rounds[1:]) / 2 for side in (0, 1))
    ratio = statistics.median(a[0] / b[0] for a, b in rounds[1:])
    gap = max((a[1] - b[1]).abs().max() for a, b in rounds)
    yield Row(
        f"One whole pass of ResNet-26 at width {width}: {count:,} images, statistics over {batch}",
        "A plain channels-last loop",
        ours,
        theirs,
        "1.05 times as long",
        f"{ratio:.2f} times as long",
        ratio <= 1.05,
        f"Whole pass: the median of {turns} turns of two queries. The scores are at most {gap * count:.0f} rows apart.",
    )
