"""The sizes of an experiment: typed, described, and checked before any data is read."""

from typing import Any, ClassVar, Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from privtune.errors import InputError


def setting(laptop: Any, meaning: str, *, least: float | None = None) -> Any:
    """A field of `Sizes`, with its value in the laptop profile. A list may not be empty, or repeat an item."""
    return Field(laptop, description=meaning, ge=least, min_length=1 if isinstance(laptop, list) else None)


class Sizes(BaseModel):
    """Subclass it with a `setting` for each size. `QUICK` and `PAPER` hold what differs in those profiles.

    A notebook may extend its family's class in turn, and change its laptop values in `LAPTOP`.
    `SCALE` is filled with the sizes for the results page.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)
    QUICK: ClassVar[dict[str, Any]] = {}
    LAPTOP: ClassVar[dict[str, Any]] = {}
    PAPER: ClassVar[dict[str, Any]] = {}
    SCALE: ClassVar[str] = ""

    @classmethod
    def of(cls, profile: str, **changes: Any) -> Self:
        values: dict[str, Any] = {}
        for family in reversed(cls.__mro__):
            values |= vars(family).get(profile.upper(), {})
        try:
            sizes = cls(**values | changes)
        except ValidationError as error:
            first = error.errors()[0]
            name = first["loc"][0]
            if first["type"] == "extra_forbidden":
                raise InputError(f"There is no size '{name}'. Choose from: {', '.join(cls.model_fields)}.") from None
            raise InputError(f"The size '{name}' cannot take {first['input']!r}. {first['msg']}.") from None
        for name, value in sizes:
            if isinstance(value, list) and (twice := [each for each in value if value.count(each) > 1]):
                raise InputError(f"The size '{name}' has {twice[0]!r} twice, and one run would count as two. Drop one.")
        sizes.check()
        return sizes

    def check(self) -> None:
        """Raise InputError if the sizes do not fit together."""

    def at_least(self, name: str, least: float, why: str) -> None:
        if (value := getattr(self, name)) < least:
            raise InputError(f"The size '{name}' is {value}, and must be at least {least:g}, {why}.")

    def among(self, name: str, whole: str) -> None:
        chosen = value if isinstance(value := getattr(self, name), list) else [value]
        if outside := [each for each in chosen if each not in getattr(self, whole)]:
            raise InputError(f"The size '{name}' has {outside[0]!r}, which '{whole}' lacks. Change either of them.")

    def table(self) -> pd.DataFrame:
        rows = [(name, _shown(value), type(self).model_fields[name].description) for name, value in self]
        return pd.DataFrame(rows, columns=["size", "value", "meaning"])


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " → ".join(map(_shown, value))
    if isinstance(value, list):
        return ", ".join(map(_shown, value)) if len(value) <= 8 else f"{_shown(value[0])} and {len(value) - 1} more"
    return str(value)
