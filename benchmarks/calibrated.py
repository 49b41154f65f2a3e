"""How much of fine-tuning's holdout gain a calibrated search gets in 1,000 queries, with no setting for each model."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import torch
import typer

import pretrained
import privtune as pt
from measure import Settings, need
from pretrained import SUPPORT, Task
from privtune.lab.engine.workers import one_thread
from privtune.lab.tables import markdown

QUERIES, SEEDS = 1000, 5
OPT_RATES = (1e-4, 1e-3, 1e-2)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(help=__doc__)
def main(
    data: Annotated[Path | None, typer.Option(help="The data folder, with CIFAR-10 and the Amazon reviews.")] = None,
    development: Annotated[bool, typer.Option("--development", help="Use the shifts that set the constants.")] = False,
) -> None:
    need("transformers", "timm")
    with one_thread():
        builders = (pretrained.distilbert, pretrained.minilm, pretrained.resnet18)
        print(markdown(pd.DataFrame([measured(build(Settings(data), development)) for build in builders])))


def measured(task: Task) -> dict[str, str]:
    """Accuracy on the holdout rows, in percent: the mean of the seeds, with their deviation."""
    keys, support = pt.KeyParameters(task.head), (task.x[:SUPPORT], task.y[:SUPPORT])
    holdout = pt.DataHolder(keys, task.x[SUPPORT:], task.y[SUPPORT:], digits=None)

    def accuracy(thetas: list[torch.Tensor]) -> np.ndarray:
        return 100 * holdout(torch.stack(thetas)).numpy()

    def searched(settings: dict) -> tuple[np.ndarray, int]:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as said:
            searches = [pt.PPS(keys, seed=seed, **settings) for seed in range(SEEDS)]
            runs = [pt.tune(search, pt.DataHolder(keys, *support, budget=QUERIES), check=True) for search in searches]
        return accuracy([run.theta for run in runs]), len(said)

    settings = pt.calibrate(keys, task.public, QUERIES)
    start, (default, _), (calibrated, warned) = accuracy([keys.vector()])[0], searched({}), searched(settings)
    # The yardstick gets its best rate on the holdout rows, so that a poor one cannot flatter the search.
    opt = accuracy([pt.baselines.opt(keys, *support, rate=rate) for rate in OPT_RATES]).max()
    return {
        "Model and shift": task.name,
        "sigma, step": f"{settings['sigma']:.2g}, {settings['step']:.2g}",
        "Start": f"{start:.1f}",
        "Defaults": f"{default.mean():.1f} ± {default.std(ddof=1):.1f}",
        "Calibrated": f"{calibrated.mean():.1f} ± {calibrated.std(ddof=1):.1f}",
        "OPT": f"{opt:.1f}",
        "Share of OPT's gain": f"{(calibrated.mean() - start) / (opt - start):.0%}" if opt > start else "no gain",
        "Runs that warned": f"{warned} of {SEEDS}",
    }


if __name__ == "__main__":
    try:
        app()
    except pt.PrivtuneError as error:
        sys.exit(f"Error: {error}")
