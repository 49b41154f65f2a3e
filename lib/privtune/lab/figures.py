"""The one figure style."""

import io
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from privtune.files import write_atomically

# Okabe and Ito's palette, which colour-blind readers can tell apart. A method keeps its colour everywhere.
COLOURS = {
    "INI": "#8c8c8c",
    "OPT": "#000000",
    "PPS": "#0072b2",
    "RS": "#e69f00",
    "LCPS": "#009e73",
    "BN": "#56b4e9",
    "Tent": "#cc79a7",
    "ablation": "#d55e00",  # a method with one of its parts taken out
    "support": "#332288",
    "holdout": "#aa4499",
}


def use_style() -> None:
    settings = {
        "figure.constrained_layout.use": True,
        "figure.dpi": 100,
        "savefig.dpi": 150,
        "axes.grid": True,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "grid.color": "0.92",
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
    sns.set_theme("paper", "ticks", "colorblind", font="DejaVu Sans", font_scale=1.1, rc=settings)


def panels(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (4.2, 3.0), **shared: Any
) -> tuple[Figure, Any]:
    """A figure whose panels each have `size` inches."""
    return plt.subplots(rows, columns, figsize=(size[0] * columns, size[1] * rows), **shared)


def band(ax: Axes, x: Any, runs: Any, label: str, colour: Any = None, **line: Any) -> None:
    """The mean of `runs` (one curve each) with one standard deviation either side."""
    curves = np.stack([np.broadcast_to(run, len(x)) for run in runs]).astype(float)
    mean, deviation = curves.mean(axis=0), curves.std(axis=0, ddof=1 if len(curves) > 1 else 0)
    colour = COLOURS[label] if colour is None else colour
    ax.plot(x, mean, color=colour, label=label, **line)
    ax.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.14, linewidth=0)


def method_curves(axes: Any, runs: pd.DataFrame, title: str = "") -> None:
    """Accuracy against queries for each method, on support and on holdout rows. Baselines are level lines."""
    last = max(steps[-1] for steps in runs.steps)
    for ax, part in zip(axes, ("support", "holdout"), strict=True):
        for method, rows in runs.groupby("method", sort=False):
            steps = rows.steps.iloc[0]
            x, style = (steps, "-") if len(steps) > 1 else ([0, last], ":" if method == "INI" else "--")
            band(ax, x, rows[part], str(method), linestyle=style)
        ax.set(title=f"{title}{part}", xlabel="queries")
    axes[0].set(ylabel="accuracy (%)")


def save_figure(figure: Figure, folder: Path, name: str) -> None:
    # Without a date in the PDF, the same figure gives the same file.
    for ending, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        content = io.BytesIO()
        figure.savefig(content, format=ending, metadata=metadata, bbox_inches="tight")
        write_atomically(folder / "figures" / f"{name}.{ending}", content.getvalue())
