"""The one figure style."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from privtune.files import write_atomically
from privtune.lab.intervals import Estimate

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
    "Guided": "#882255",
    "no query": "#ddaa33",  # guided search's directions, mixed evenly
    "pooled": "#997700",  # one direction from all the provider's shifts, with no query
    "CMA-ES": "#332288",
    "HPO": "#000000",
    "Noisy": "#8c8c8c",
    "DL": "#e69f00",
    "ARL": "#009e73",
    "DP": "#0072b2",
    "S-DP": "#56b4e9",
    "MO-HPO": "#d55e00",
    "MO-HPO+DP": "#cc79a7",
    "LEACE": "#332288",
    "MO-HPO+noise": "#882255",
    "against the audit": "#997700",
    "narrow": "#44aa99",
    "prediction": "#8c8c8c",
    "trial": "#0072b2",
    "support": "#332288",
    "holdout": "#aa4499",
}
MARKERS = dict(
    zip(("HPO", "Noisy", "DL", "ARL", "DP", "S-DP", "MO-HPO", "MO-HPO+DP", "LEACE"), "oXv^sDP*h", strict=True)
) | {"MO-HPO+noise": "*", "against the audit": "P", "narrow": "<", "prediction": "s"}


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


def headed(figure: Figure, title: str) -> Figure:
    """`figure` under a title."""
    figure.text(0.0, 1.01, title, va="bottom", size="large", weight="bold")
    return figure


def pin_legends(figure: Figure) -> None:
    """Fix the layout as it stands. Saving widens the canvas for a title or a note, and legends would move onto them."""
    if figure.legends:
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, 0, 1, 1), figure.transFigure)


def pair_panels(count: int, size: tuple[float, float], **shared: Any) -> tuple[Figure, list[Axes]]:
    """`count` panels, two to a row."""
    figure, axes = panels((count + 1) // 2, min(2, count), size, squeeze=False, **shared)
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, list(axes.flat[:count])


def band(ax: Axes, x: Any, runs: Any, label: str, colour: Any = None, **line: Any) -> None:
    """The mean of `runs` (one curve each) with one standard deviation either side."""
    curves = np.stack([np.broadcast_to(run, len(x)) for run in runs]).astype(float)
    mean, deviation = curves.mean(axis=0), curves.std(axis=0, ddof=1 if len(curves) > 1 else 0)
    colour = COLOURS[label] if colour is None else colour
    ax.plot(x, mean, color=colour, label=label, **line)
    ax.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.14, linewidth=0)


def whiskers(ax: Axes, names: Sequence[str], estimates: Sequence[Estimate], shift: float = 0.0, **look: Any) -> None:
    """A dot with its interval over each name. `shift` moves them sideways, to make room for another series."""
    value, low, high = np.array([(each.value, each.low, each.high) for each in estimates]).T
    look.setdefault("fmt", "o")
    ax.errorbar(np.arange(len(names)) + shift, value, [value - low, high - value], **look)
    ax.set_xticks(range(len(names)), names)
    ax.set(xlim=(-0.5, len(names) - 0.5))
    ax.grid(False, axis="x")


def from_one_start(runs: Any, origins: Any) -> np.ndarray:
    """`runs`, moved so that the curves in `origins` would all start at their mean.

    Splits differ in difficulty by more than methods do, and this keeps that out of a band.
    """
    starts = np.stack(list(origins))[:, :1]
    return np.stack(list(runs)) - starts + starts.mean()


def method_curves(axes: Any, runs: pd.DataFrame, title: str = "") -> None:
    """Accuracy against queries for each method, on support and on holdout rows. Baselines are level lines."""
    last = max(steps[-1] for steps in runs.steps)
    for ax, part in zip(axes, ("support", "holdout"), strict=True):
        for method, rows in runs.groupby("method", sort=False):
            steps = rows.steps.iloc[0]
            x, style = (steps, "-") if len(steps) > 1 else ([0, last], ":" if method == "INI" else "--")
            band(ax, x, from_one_start(rows[part], runs[runs.method == "INI"][part]), str(method), linestyle=style)
        ax.set(title=f"{title}{part}", xlabel="queries")
    axes[0].set(ylabel="accuracy (%)")


def trials_and_front(ax: Axes, trials: pd.DataFrame) -> None:
    """A search's trials by error and risk, and its Pareto front, which only fully trained ones can join."""
    usable, full, front = trials.status == "ok", trials.budget == trials.budget.max(), trials[trials.on_front]
    ax.scatter("error", "risk", 14, "0.7", marker="x", linewidths=0.8, label="collapsed", data=trials[~usable])
    ax.scatter("error", "risk", 12, "0.55", linewidths=0, label="stopped early", data=trials[usable & ~full])
    ax.scatter("error", "risk", 45, COLOURS["trial"], label="fully trained", data=trials[usable & full])
    ax.plot(
        "error",
        "risk",
        "o-",
        data=front.sort_values("error"),
        color=COLOURS["MO-HPO"],
        markersize=3,
        drawstyle="steps-post",
        label="Pareto front",
    )
    ax.set(xlabel="error", ylabel="risk")


def trade_offs(rows: pd.DataFrame, methods: list[str], risk: str = "risk") -> Figure:
    """A panel for each task pair, with each method's mean accuracy and risk. Small marks are single seeds."""
    pairs = list(rows.groupby(["main", "private"], sort=False))
    figure, axes = pair_panels(len(pairs), (4.4 if len(pairs) > 1 else 6.5, 2.9))
    for ax, ((main, private), cells) in zip(axes, pairs, strict=True):
        for method in methods:
            own = cells[cells.method == method]
            style: dict[str, Any] = {"color": COLOURS[method], "marker": MARKERS[method]}
            area = 170 if method in ("HPO", "MO-HPO+DP") else 60  # MO-HPO may lie on HPO, and a star looks small
            ax.scatter(own.accuracy, own[risk], 10, alpha=0.45, linewidths=0, **style)
            ax.scatter(own.accuracy.mean(), own[risk].mean(), area, label=method, edgecolors="white", **style)
        ax.locator_params("x", nbins=6)
        ax.axhline(cells.floor.mean(), color="0.4", linestyle=":", linewidth=1, label="floor")
        ax.axvline(cells.majority.mean(), color="0.4", linestyle="--", linewidth=1, label="majority rate")
        ax.set(xlabel=f"{main} accuracy".replace("_", " "), ylabel=f"risk for {private}".replace("_", " "))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return headed(figure, "Accuracy against risk for each method: the lower right is best")


def coloured_trials(ax: Axes, trials: pd.DataFrame, x: str, y: str, colour: str) -> ScalarMappable:
    """Trials as dots, or as crosses if they collapsed. The result is for a colour bar."""
    scale, across = (ScalarMappable(Normalize(trials[colour].min(), trials[colour].max()), "viridis"), trials[x])
    if not pd.api.types.is_numeric_dtype(across):
        codes, names = pd.factorize(across, sort=True)
        across = pd.Series(codes + 0.4 * (0.618 * np.arange(len(codes)) % 1 - 0.5), trials.index)
        ax.set_xticks(range(len(names)), names)
    for marker, rows in (("o", trials[trials.status == "ok"]), ("X", trials[trials.status != "ok"])):
        shades = scale.to_rgba(rows[colour].to_numpy())
        ax.scatter(
            across[rows.index], rows[y], _areas(rows, trials), shades, marker=marker, edgecolors="0.3", linewidths=0.3
        )
    for axis, name in (("x", x), ("y", y)):
        ax.set(**{f"{axis}label": name.replace("_", " ")})
        if name in ("learning_rate", "weight_decay") and len(trials):
            ax.set(**{f"{axis}scale": "log"})
    return scale


def _areas(rows: pd.DataFrame, trials: pd.DataFrame) -> pd.Series:
    return 15 + 55 * rows.budget / trials.budget.max()


def save_figure(figure: Figure, folder: Path, name: str) -> None:
    # Without a date in the PDF, the same figure gives the same file.
    for ending, metadata in (("png", {}), ("pdf", {"CreationDate": None})):
        content = io.BytesIO()
        figure.savefig(content, format=ending, metadata=metadata, bbox_inches="tight")
        write_atomically(folder / "figures" / f"{name}.{ending}", content.getvalue())
