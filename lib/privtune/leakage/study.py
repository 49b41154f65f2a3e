"""The result of a hyper-parameter search: its trials, its front, a rule to pick one, and a plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from privtune.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Choice:
    """A trial's number, what to pass to the objective to train it again, its costs, and the rule that picked it."""

    trial: int
    configuration: dict[str, Any]
    costs: dict[str, float]
    rule: str


@dataclass(frozen=True)
class Study:
    """`trials` has a row for each trial: its configuration's number, budget, origin, status, parameters and values.

    `front` has the usable trials at the full budget that no other beats, in order of the first objective.
    """

    trials: pd.DataFrame
    front: pd.DataFrame
    configurations: list[dict[str, Any]]
    objectives: Sequence[str] = ("error", "risk")

    def pick(self, within: float = 0.01, at_most: Mapping[str, float] | None = None) -> Choice:
        """The least second objective among the front's trials that are `within` so much of the best first one.

        `at_most`, such as {"risk": 0.1}, first drops the trials above any of its limits.
        """
        first, second, limits = self.objectives[0], self.objectives[:2][-1], dict(at_most or {})
        if self.front.empty:
            raise InputError("No usable trial reached the full budget, so there is none to pick. Run more trials.")
        if not within >= 0 or not limits.keys() <= set(self.objectives):
            raise InputError(f"within must be 0 or more, and at_most may name only {', '.join(self.objectives)}.")
        allowed = self.front
        for name, limit in limits.items():
            if not (least := allowed[name].min()) <= limit:
                raise InputError(
                    f"No trial has {name} of at most {limit:g}: the least is {least:.3g}. Raise the limit."
                )
            allowed = allowed[allowed[name] <= limit]
        close = allowed[allowed[first] <= allowed[first].min() + within + 1e-12]  # 0.12 + 0.01 is to admit 0.13
        best = close.sort_values([second, first, "trial"]).iloc[0]
        rule = f"the least {second}" + (f" within {within:g} of the least {first}" if second != first else "")
        rule += "".join(f", with {name} at most {limit:g}" for name, limit in limits.items())
        costs = {name: float(best[name]) for name in self.objectives}
        return Choice(int(best["trial"]), dict(self.configurations[int(best["configuration"])]), costs, rule)

    def plot(self, ax: "Axes | None" = None, choice: Choice | None = None) -> "Axes":
        """Draw the usable trials by their first two objectives, or one against their number, and ring `choice`."""
        import matplotlib.pyplot as plt  # here, so that `import privtune` works without the package

        ax, usable = ax or plt.subplots(layout="constrained")[1], self.trials[self.trials["status"] == "ok"]
        x, y = self.objectives[:2] if len(self.objectives) > 1 else ("trial", self.objectives[0])
        areas = 8 + 40 * usable["budget"] / self.trials["budget"].max()
        ax.scatter(usable[x], usable[y], areas, "0.55", alpha=0.6, linewidths=0, label="trial, by budget")
        style = "o-" if len(self.objectives) == 2 else "o"  # a front of more objectives is no staircase
        ax.plot(self.front[x], self.front[y], style, color="C0", drawstyle="steps-post", label="front")
        if choice is not None:
            picked = usable[usable["trial"] == choice.trial]
            ax.scatter(picked[x], picked[y], 200, facecolors="none", edgecolors="C1", linewidths=2, label="choice")
        title = f"{len(self.front)} on the front, of {len(usable)} usable trials in {len(self.trials)}"
        ax.set(xlabel=x, ylabel=y, title=title)
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3, frameon=False, fontsize="small")
        return ax
