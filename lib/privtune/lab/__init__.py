"""What the notebooks share: profiles, records, workers, intervals, claims and the figure style."""

from privtune.lab.claims import above, below, within
from privtune.lab.engine.options import notebooks_folder
from privtune.lab.engine.units import grid
from privtune.lab.notebook import Lab
from privtune.lab.slider import sliders

__all__ = ["Lab", "above", "below", "grid", "notebooks_folder", "sliders", "within"]
