"""What the notebooks share: profiles, records, workers, intervals, claims and the figure style."""

from privtune.lab.claims import above, below, within
from privtune.lab.notebook import Lab
from privtune.lab.units import grid

__all__ = ["Lab", "above", "below", "grid", "within"]
