"""The picture of an audit: a line for each risk, with its interval. Importing this loads matplotlib."""

from typing import Any, NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from privtune.leakage.report import LEAK, NONE_FOUND, TOO_FEW, Report, Reports

_COLOURS = {LEAK: "#d55e00", NONE_FOUND: "#0072b2", TOO_FEW: "#8c8c8c"}
_MOST_CLASSES = 10


class _Line(NamedTuple):
    """A bar, with the `report` whose result it is, or else a class's dot."""

    name: str
    risk: float
    interval: tuple[float, float] | None = None
    report: Report | None = None


def draw_one(report: Report, ax: Axes | None) -> Axes:
    lines = [
        _Line(name, risk, report.interval, report) if name == report.adversary else _Line(name, risk)
        for name, risk in zip(report.adversaries.adversary, report.adversaries.risk, strict=True)
    ]
    titles = {
        LEAK: f"The embeddings reveal {report.private or 'the private attribute'}",
        NONE_FOUND: f"No leak of {report.private or 'the private attribute'} was found",
        TOO_FEW: f"Too few rows to tell whether {report.private or 'the attribute'} leaks",
    }
    return _draw(lines + _classes(report), f"{titles[report.outcome]} ({report.rows:,} rows)", ax)


def draw_several(reports: Reports, ax: Axes | None) -> Axes:
    lines = []
    for name, report in reports.items():
        lines += [_Line(f"{name}: {report.outcome}", report.risk, report.interval, report), *_classes(report)]
    leaks = sum(report.outcome == LEAK for report in reports.values())
    unknown = sum(report.outcome == TOO_FEW for report in reports.values())
    title = f"A leak in {leaks} of {len(reports)} attributes" + (f", and too few rows for {unknown}" if unknown else "")
    return _draw(lines, title, ax)


def _classes(report: Report) -> list[_Line]:
    """The most exposed classes. Of two, each has the risk of the whole."""
    shown = report.classes.head(_MOST_CLASSES if len(report.classes) > 2 else 0)
    return [_Line(str(each.label)[:30], each.risk, (each.low, each.high)) for each in shown.itertuples()]


def _draw(lines: list[_Line], title: str, ax: Axes | None) -> Axes:
    ax = ax or plt.subplots(figsize=(6.5, 1.9 + 0.27 * len(lines)), layout="constrained")[1]
    marks: dict[str, Any] = {}
    for place, (_, risk, interval, report) in enumerate(lines):
        if report or not interval:
            ax.barh(place, risk, height=0.6, color=_COLOURS[report.outcome] if report else "0.82")
        if interval:
            label, size, colour = ("risk, with its 95% interval", 5, "k") if report else ("one class", 3, "0.4")
            spread = [[max(risk - interval[0], 0)], [max(interval[1] - risk, 0)]]
            marks[label] = ax.errorbar(risk, place, xerr=spread, fmt="o", color=colour, markersize=size, linewidth=1)
        if report and report.floor is not None:
            marks["floor, from the main label"] = ax.scatter(report.floor, place, 260, "#009e73", marker="|", zorder=3)
        if report and report.bound is not None:
            marks["most that may be missed"] = ax.scatter(report.bound, place, 40, "#332288", marker="<", zorder=3)
    ax.axvline(0, color="0.3", linewidth=0.8)
    ax.set_yticks(range(len(lines)), [line.name for line in lines], parse_math=False)
    for tick, line in zip(ax.get_yticklabels(), lines, strict=True):
        tick.set_fontweight("bold" if line.report else "normal")
    ax.use_sticky_edges = False
    ax.set_xlim(right=max(ax.get_xlim()[1], 0.25))  # so that noise does not fill the picture
    ax.set(xlabel="risk (balanced accuracy above chance)", ylim=(len(lines) - 0.5, -0.5))
    ax.set_title(title, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(False, axis="y")
    below = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
    ax.legend(
        marks.values(), marks, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=2, frameon=False
    )
    return ax
