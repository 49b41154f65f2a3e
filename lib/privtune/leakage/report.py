"""What an audit found, in numbers and in words."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEAK, NONE_FOUND, TOO_FEW = "leak", "none found", "too few rows"
CLEAR = 0.1  # the largest risk that "none found" may leave open


@dataclass(frozen=True)
class Report:
    """`risk` is balanced accuracy minus 1/K, on rows that neither trained nor chose the `adversary`.

    `floor` is the risk from the true main label alone, or None without one. `adversaries` has each one's risk
    on the choosing and on the reporting rows, and `classes` each class's. `exposed` names the classes that
    clearly leak. If no leak was found, `detectable` is the smallest planted one that these rows showed, and
    `bound` the largest risk left open. `audited` is less than `rows` if they were sampled, as `notes` then says.
    """

    risk: float
    interval: tuple[float, float]
    floor: float | None
    adversary: str
    adversaries: pd.DataFrame
    rows: int
    classes: pd.DataFrame = field(default_factory=pd.DataFrame)
    exposed: tuple[str, ...] = ()
    detectable: float | None = None
    bound: float | None = None
    audited: int | None = None
    notes: tuple[str, ...] = ()
    private: str | None = None
    main: str | None = None

    @property
    def outcome(self) -> str:
        """One of "leak", "none found" and "too few rows"."""
        if self.interval[0] > 0 or self.exposed:
            return LEAK
        return NONE_FOUND if self.bound is not None and self.bound <= CLEAR else TOO_FEW

    @property
    def verdict(self) -> str:
        private = f"'{self.private}'" if self.private else "the private attribute"
        if self.outcome != LEAK:
            bound = math.ceil(100 * (1 if self.bound is None else self.bound)) / 100
            if self.outcome == NONE_FOUND:
                return f"No leak of {private} was found, and any that these adversaries can find is under {bound:.2f}."
            return (
                f"Too few rows to tell whether the embeddings reveal {private}: a risk as large as {bound:.2f} "
                "could have been missed. Add rows, above all of its rarest class and from more subjects."
            )
        if self.interval[0] <= 0:
            return f"The embeddings reveal {private} for some classes: {', '.join(self.exposed)}."
        if self.floor is None:
            return f"The embeddings reveal {private}."
        more = "more than" if self.interval[0] > self.floor else "but not clearly more than"
        main = f"'{self.main}'" if self.main else "the main label"
        return f"The embeddings reveal {private}, {more} {main} alone does."

    def __str__(self) -> str:
        low, high = self.interval
        lines = [
            ("risk", f"{self.risk:.3f} (95% interval {low:.3f} to {high:.3f}), found by the {self.adversary}"),
            ("scale", f"0 is chance and {1 - 1 / max(len(self.classes), 2):.3f} is certainty"),
        ]
        if self.floor is not None:
            lines.append(("floor", f"{self.floor:.3f}, from the main label alone"))
        if self.detectable is not None:
            found = f"a planted leak of {self.detectable:.3f} was found, and smaller ones were missed"
            lines.append(
                ("self-test", found if self.detectable < 1 - 1 / len(self.classes) else "every leak was missed")
            )
        lines.append(("rows", f"{self.rows:,}"))
        lines += [
            ("class", f"{each.label} ({each.rows:,}): risk {each.risk:.3f} ({each.low:.3f} to {each.high:.3f})")
            for each in self.classes.head(12).itertuples()
        ]
        if len(self.classes) > 12:
            lines.append(("class", f"and {len(self.classes) - 12} more, of lower risk"))
        lines += [("note", note) for note in self.notes]
        return "\n".join([self.verdict, *(f"  {name:<11}{text}" for name, text in lines)])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each adversary's risk, and each class's if there are more than two."""
        from privtune.leakage.report_plot import draw_one

        return draw_one(self, ax)


class Reports(dict[str, Report]):
    """The `Report` of each of several private attributes, by name."""

    @property
    def table(self) -> pd.DataFrame:
        rows = [(name, r.outcome, r.risk, *r.interval, r.floor, r.bound, r.adversary) for name, r in self.items()]
        return pd.DataFrame(rows, columns=["private", "outcome", "risk", "low", "high", "floor", "bound", "adversary"])

    def __str__(self) -> str:
        return "\n".join(map(str, self.values()))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each attribute's risk and outcome, with its classes under it."""
        from privtune.leakage.report_plot import draw_several

        return draw_several(self, ax)
