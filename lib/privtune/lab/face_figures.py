"""The leakage paper's figures, for any body."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from privtune.lab.cells import Cells, Pair
from privtune.lab.figures import COLOURS, MARKERS, coloured_trials, headed, pair_panels, panels, trials_and_front
from privtune.lab.intervals import Estimate

NEAR = 0.1  # of accuracy: the paper compares the models that are this near the best


def fronts(searches: Mapping[Pair, pd.DataFrame]) -> Figure:
    """Figure 3: each search's trials, on one scale of risk, with the accurate ones shaded."""
    figure, axes = pair_panels(len(searches), size=(4.4, 2.5), sharey=True)
    for ax, ((main, private), trials) in zip(axes, searches.items(), strict=True):
        best = trials.error[trials.status == "ok"].min()
        trials_and_front(ax, trials)
        ax.axvspan(best, best + NEAR, color="#dcecf6", zorder=0, label="within 10 points of the best")
        ax.set(xlabel=f"{main} error", ylabel=f"risk for {private}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return headed(figure, "How much does risk vary among the accurate models, in the shade?")


def rate_against_risk(searches: Mapping[Pair, pd.DataFrame]) -> Figure:
    """Figure 4: a straight line through all trials, and one through those that did not collapse."""
    figure, axes = panels(1, len(searches), size=(4.6 if len(searches) > 1 else 7.0, 3.1), sharey=True, squeeze=False)
    for ax, ((main, private), trials) in zip(axes.flat, searches.items(), strict=True):
        usable, failed = trials[trials.status == "ok"], trials[trials.status != "ok"]
        ax.scatter(usable.learning_rate, usable.risk, 25, COLOURS["trial"], label="learnt the main task")
        ax.scatter(failed.learning_rate, failed.risk, 25, COLOURS["INI"], marker="x", label="collapsed")
        for rows, colour, line, label in ((trials, "INI", "--", "all"), (usable, "trial", "-", "those that learnt")):
            if rows.learning_rate.nunique() > 2:
                rates = np.log10(rows.learning_rate)
                ends, fitted = np.array([rates.min(), rates.max()]), np.polyfit(rates, rows.risk, 1)
                ax.plot(10**ends, np.polyval(fitted, ends), line, color=COLOURS[colour], label=f"trend of {label}")
        ax.set(xscale="log", xlabel="Adam's learning rate", ylabel=f"risk for {private}", title=f"Trained for {main}")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return headed(figure, "Does a higher rate leak less, or only break the model?")


def effects(found: Mapping[str, Mapping[str, Estimate | None]], title: str, margin: float = 0.0) -> Figure:
    """Figure 5: each setting's correlation with risk, in each of up to three views. `margin` is shaded about zero."""
    figure, ax = panels(size=(7.0, 1.5 + 0.5 * len(found)))
    views = list(next(iter(found.values())))
    for view, shift, shade, marker in zip(
        views, (-0.2, 0, 0.2), ("0.65", "0.3", COLOURS["trial"]), "s^o", strict=False
    ):
        known = {place + shift: e for place, each in enumerate(found.values()) if (e := each[view])}
        ax.hlines(list(known), [e.low for e in known.values()], [e.high for e in known.values()], color=shade)
        ax.plot([e.value for e in known.values()], list(known), marker, color=shade, label=view)
    if margin:
        ax.axvspan(-margin, margin, color="#dcecf6", zorder=0, label="does not matter")
    ax.axvline(0, color="0.2", linewidth=0.8)
    ax.set_yticks(range(len(found)), list(found))
    ax.set(xlabel="correlation with risk", ylim=(len(found) - 0.5, -0.5))
    ax.grid(False, axis="y")
    figure.legend(loc="outside lower center", ncols=4)
    return headed(figure, title)


def rate_and_decay(trials: pd.DataFrame, private: str) -> Figure:
    """Figure 6."""
    figure, ax = panels(size=(5.6, 3.6))
    shades = coloured_trials(ax, trials, "learning_rate", "weight_decay", "risk")
    figure.colorbar(shades, ax=ax, label=f"risk for {private}")
    return headed(figure, "Where in rate and decay is the risk least?")


def changes(cells: Cells, methods: Sequence[str], risk: str = "risk") -> Figure:
    """Figure 8: what each method does to HPO's risk and accuracy, in each pair of tasks and on average."""
    figure, axes = panels(1, 2, size=(4.4, 1.2 + 0.36 * len(methods)), sharey=True)
    titles = {risk: "Risk: further left hides more", "accuracy": "Accuracy: further left costs more"}
    for ax, (measure, title) in zip(axes, titles.items(), strict=True):
        for place, method in enumerate(methods):
            each = [100 * cells.gap(pair, measure, method, "HPO").value for pair in cells.pairs]
            look: dict[str, Any] = {"color": COLOURS[method], "marker": MARKERS[method]}
            ax.plot(each, [place] * len(each), "|", color="0.55", markersize=8)
            ax.plot(np.mean(each), place, markersize=9, **look)
        ax.axvline(0, color=COLOURS["HPO"], linewidth=0.8)
        ax.set(title=title, xlabel="change from HPO (points)")
    axes[0].set_yticks(range(len(methods)), methods)
    axes[0].invert_yaxis()
    return headed(figure, "What does each method hide, and what does it cost?")


def both_adversaries(cells: Cells, methods: Sequence[str]) -> Figure:
    """For each pair and method, the mean risk that the paper's adversary finds, and the audit's."""
    figure, axes = pair_panels(len(cells.pairs), size=(4.6, 0.9 + 0.2 * len(methods)), sharey=True)
    for ax, (main, private) in zip(axes, cells.pairs, strict=True):
        own = pd.DataFrame(
            [cells.of((main, private), each)[["risk", "audit_risk", "floor"]].mean() for each in methods]
        )
        ax.hlines(methods, own.risk, own.audit_risk, color="0.7", zorder=1)
        ax.scatter(own.risk, methods, 35, "white", edgecolors="0.2", label="the paper's adversary")
        ax.scatter(own.audit_risk, methods, 25, "0.1", marker="D", label="the audit's panel")
        ax.axvline(own.floor.mean(), color="0.4", linestyle=":", label="floor")
        ax.set(xlabel=f"risk for {private}, when trained for {main}")
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return headed(figure, "Does the audit find more than the paper's adversary?")
