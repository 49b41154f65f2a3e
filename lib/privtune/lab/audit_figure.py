"""The picture of an audit's report."""

from matplotlib.axes import Axes

from privtune.lab.figures import COLOURS
from privtune.leakage.auditing import Report


def draw_report(ax: Axes, report: Report) -> None:
    """Each adversary's risk, with the interval of the one that was chosen, beside chance and the floor."""
    names, (low, high) = list(report.adversaries.adversary), report.interval
    colours = [COLOURS["trial"] if name == report.adversary else "0.75" for name in names]
    ax.barh(names, report.adversaries.risk, height=0.6, color=colours)
    spread = [[report.risk - low], [high - report.risk]]
    chosen = f"chosen adversary: {report.risk:.2f}, with its 95% interval"
    ax.errorbar(report.risk, names.index(report.adversary), xerr=spread, fmt="o", color="k", capsize=4, label=chosen)
    ax.axvline(0, color="0.3", linewidth=0.8)
    if report.floor is not None:
        floor = f"floor, from the main label alone: {report.floor:.2f}"
        ax.axvline(report.floor, color=COLOURS["MO-HPO"], linestyle="--", label=floor)
    ax.set(xlabel="risk (balanced accuracy above chance)", ylabel="adversary", ylim=(len(names) - 0.5, -0.5))
    ax.grid(False, axis="y")
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.28))
