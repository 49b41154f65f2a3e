"""A search's journal: its settings and its finished trials, as JSON Lines."""

import json
from pathlib import Path
from typing import Any

from privtune.errors import InputError
from privtune.files import write_atomically

FORMAT = 1


class Journal:
    """Without a `path` it lives in memory. A last line that was cut short is dropped, and costs that trial."""

    def __init__(self, path: str | Path | None, settings: dict[str, Any]) -> None:
        self.path = None if path is None else Path(path)
        self._head = json.loads(json.dumps({"format": FORMAT, "settings": settings}))
        self.trials: list[dict[str, Any]] = []
        if self.path and self.path.exists() and (lines := self.path.read_bytes().strip().splitlines()):
            self._check(self._parse(lines[0]))
            parsed = [self._parse(line) for line in lines[1:]]
            if None in parsed[:-1]:
                raise InputError(
                    f"{self.path}, line {parsed.index(None) + 2} is damaged. Delete it and the lines after it."
                )
            self.trials = [trial for trial in parsed if trial]

    def add(self, trial: dict[str, Any]) -> None:
        self.trials.append(trial)
        if self.path:
            write_atomically(self.path, "".join(json.dumps(entry) + "\n" for entry in [self._head, *self.trials]))

    @staticmethod
    def _parse(line: bytes) -> dict[str, Any] | None:
        try:
            return dict(json.loads(line))
        except (TypeError, ValueError):
            return None

    def _check(self, head: dict[str, Any] | None) -> None:
        if not head or not isinstance(head.get("format"), int):
            raise InputError(f"{self.path} is not a search's journal. Name another file.")
        if head["format"] > FORMAT:
            raise InputError(
                f"{self.path} has journal format {head['format']}, and this privtune reads up to {FORMAT}. Upgrade it."
            )
        if changed := [
            name for name, value in self._head["settings"].items() if head.get("settings", {}).get(name) != value
        ]:
            raise InputError(
                f"{self.path} is of a search with other {', '.join(changed)}. Restore them, or name another file."
            )
