"""The picture of an audit's report."""

from matplotlib.axes import Axes

from privtune.leakage.auditing import Report


def draw_report(ax: Axes, report: Report) -> None:
    """`report.plot(ax)`, without its title."""
    title = ax.get_title()
    report.plot(ax).set_title(title)
