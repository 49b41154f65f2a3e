"""Stored activations, under a cap on their memory."""

from privtune.feedback.program import State
from privtune.inputs import tensors


class ActivationCache:
    """The states of a program for each chunk of rows, at some of its positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._states: dict[tuple[int, int], tuple[State, int]] = {}

    def get(self, position: int, chunk: int) -> State | None:
        found = self._states.get((position, chunk))
        return found[0] if found else None

    def put(self, position: int, chunk: int, state: State, *, evict: bool) -> None:
        """Store `state` if it fits. With `evict`, the oldest states of other positions make room for it."""
        size = sum(tensor.nbytes for tensor in tensors(state))
        if evict and size <= self.capacity:
            others = [key for key in self._states if key[0] != position]
            while others and self.used + size > self.capacity:
                self._drop(others.pop(0))
        if self.used + size <= self.capacity:
            self._states[position, chunk] = state, size
            self.used += size

    def forget_after(self, position: int) -> None:
        for key in [key for key in self._states if key[0] > position]:
            self._drop(key)

    def _drop(self, key: tuple[int, int]) -> None:
        self.used -= self._states.pop(key)[1]
