"""Defences against attribute leakage. Each turns a trained network into one whose embeddings should reveal less."""

from privtune.leakage.defences.arl import ARL
from privtune.leakage.defences.base import Defence
from privtune.leakage.defences.disentangle import DL
from privtune.leakage.defences.dp import DP
from privtune.leakage.defences.examples import Examples, filtered
from privtune.leakage.defences.leace import LEACE
from privtune.leakage.defences.noisy import Noisy
from privtune.leakage.defences.siamese import Siamese

__all__ = ["ARL", "DEFENCES", "DL", "DP", "LEACE", "Defence", "Examples", "Noisy", "Siamese", "filtered"]

DEFENCES: dict[str, type[Defence]] = {kind.__name__: kind for kind in (ARL, DL, DP, LEACE, Noisy, Siamese)}
