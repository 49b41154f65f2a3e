"""One figure of the headline claims: each one's rule, our interval, and the paper's value where it gives one."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from privtune.lab.claims import Rule
from privtune.lab.figures import panels
from privtune.lab.summary import SOURCES, source_of, wording

_COLOURS = {"holds": "#0072b2", "fails": "#d55e00", "unclear": "#333333"}
_SHADE, _PAPER = "#dcecf6", {"marker": "D", "color": "#e69f00", "linestyle": ""}


def headline_figure(claims: pd.DataFrame) -> Figure:
    chosen = claims[claims.headline == "yes"]
    rows: list[str | pd.Series] = []
    for source, title in SOURCES.items():
        if own := [claim for _, claim in chosen[source_of(chosen) == source].iterrows()]:
            rows += [title, *own]
    figure, axes = panels(len(rows), 2, size=(4.8, 0.5), width_ratios=[5, 4], squeeze=False)
    for (label, ax), row in zip(axes, rows, strict=True):
        label.set_axis_off()
        if isinstance(row, str):
            label.text(0, 0, row, weight="bold", in_layout=False)
            ax.set_axis_off()
        else:
            label.text(0, 0.3, textwrap.fill(f"{row.notebook[:2]}  {wording(row.claim)}", 68), va="center", size=9)
            _draw(ax, row)
    marks = [Line2D([], [], marker="o", color="0.2"), Line2D([], [], **_PAPER), Patch(color=_SHADE)]  # type: ignore[arg-type]
    names = ["ours, with its interval", "the paper's", "where the claim is true"]
    figure.legend(marks, names, loc="outside upper right", ncols=3)
    return figure


def _draw(ax: Axes, claim: pd.Series) -> None:
    rule, colour = Rule.in_text(claim.claim), _COLOURS.get(claim.verdict, "0.55")
    ours, low, high, paper = pd.to_numeric([claim.ours, claim.low, claim.high, claim.paper.partition(" ")[0]], "coerce")
    shown = [value for value in (0, ours, low, high, paper, rule.low, rule.high) if np.isfinite(value)]
    margin = 0.12 * np.ptp(shown) or 1
    left, right = min(shown) - margin, max(shown) + margin
    ax.axvspan(max(rule.low, left), min(rule.high, right), color=_SHADE, linewidth=0)
    ax.plot(np.clip([low, high], left, right), [0, 0], color=colour, linewidth=2)
    ax.plot(ours, 0, "o", color=colour)
    ax.plot(paper, 0, **_PAPER)  # type: ignore[arg-type]
    ax.text(1.03, 0.5, claim.verdict, transform=ax.transAxes, va="center", color=colour, weight="bold")
    ax.set(xlim=(left, right), yticks=[])
    ax.locator_params("x", nbins=5)
    ax.tick_params(labelsize=7, pad=1, length=2)
    ax.spines["left"].set_visible(False)
    ax.grid(False)
