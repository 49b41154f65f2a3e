"""A 22-trial FairFace search, which is one Hyperband cycle, beside the stock way to write it."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from measure import Row, Settings, faster
from privtune.lab.steps.faces import Bench, search
from privtune.leakage.recipes import Recipe

MAIN, PRIVATE, ADVERSARY = "gender", "race", Recipe(65, "cross-entropy", "Adam", 1e-3, weight_decay=0.0)


def rows(settings: Settings) -> Iterator[Row]:
    from stock_search import StockSearch  # loads SMAC, so that neither side is timed doing so

    # The laptop profile's network, budgets and shares of rows, on fewer rows.
    count, width, trials, effort = (900, 2, 10, [1, 2]) if settings.small else (1800, 8, 22, [4, 12])
    setup = {"width": width, "pixels": 32, "hidden": 128, "budgets": [1, 9], "drops": [7]}
    setup |= {"adversary": count // 3, "choose": count // 6}
    data, cpu = settings.dataset("fairface", size=36, train=count, validation=50), torch.device("cpu")
    private = {"private": PRIVATE, "adversary": asdict(ADVERSARY), "effort": {"trials": 1, "budgets": effort}}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(data, setup, MAIN, 0, Path(scratch), cpu)  # reads the images, for both sides
        stock = StockSearch(bench, PRIVATE, ADVERSARY, effort[1], settings)
        stock.train(bench.build(ADVERSARY), ADVERSARY, 1)  # torch sets up much on its first step
        stock.epochs = 0
        ours, found = settings.timed(lambda: search(data, setup, MAIN, trials, 0, Path(scratch), cpu, **private))
        theirs, finished = settings.timed(lambda: stock.run(trials, Path(scratch) / "stock"))
    yield faster(
        f"A {len(found['table']['trial'])}-trial FairFace search on {count:,} images, VGG16 at width {width}",
        "Stock SMAC optimize, a DataLoader, no resumed promotions, the adversary running the backbone each epoch",
        ours,
        theirs,
        3,
        f"FairFace: the stock search ran {finished} trials, and spent {stock.seconds['networks']:.0f} s on "
        f"{stock.epochs} epochs of its networks and {stock.seconds['adversaries']:.0f} s on its adversaries, of "
        f"{effort[1]} epochs each. The two sides draw their own configurations.",
    )
