"""What a piece of work takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """Seconds, the peak bytes of memory beyond Python's own, the bytes left on disk, and the data sets read."""

    seconds: float = 0.0
    memory: float = 0.0
    disk: float = 0.0
    data: frozenset[str] = frozenset()

    def __add__(self, other: "Cost") -> "Cost":
        memory = max(self.memory, other.memory)
        return Cost(self.seconds + other.seconds, memory, self.disk + other.disk, self.data | other.data)
