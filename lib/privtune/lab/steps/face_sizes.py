"""The sizes that the face experiments share, and the parts of them that a unit is given."""

from typing import Any, ClassVar, Literal, NotRequired, TypedDict

from pydantic import PositiveInt

from privtune.errors import InputError
from privtune.lab.sizes import Sizes, setting

Task = Literal["gender", "race", "age"]
PAIRS = [
    (main, private) for main in ("gender", "race", "age") for private in ("race", "age", "gender") if main != private
]


class Setup(TypedDict):
    """A network, its training and its rows. `FaceSizes` describes each field."""

    body: NotRequired[str]
    width: int
    pixels: int
    hidden: int
    budgets: tuple[int, int]
    drops: list[int]
    adversary: int
    choose: int


class Effort(TypedDict):
    """A search for an adversary: its trials, and the least and most epochs of one."""

    trials: int
    budgets: tuple[int, int]


class FaceSizes(Sizes):
    body: Literal["VGG16", "IR-SE-50", "DINOv2"] = setting("VGG16", "the embedding network")
    width: int = setting(8, "channels in its first stage", least=1)
    pixels: int = setting(32, "the side of a crop, cut from an image a seventh larger", least=16)
    hidden: int = setting(128, "width of the Linear head and of the adversary", least=1)
    train: int = setting(24000, "training faces, shared out among network, adversary and choosing")
    adversary: int = setting(8000, "those that train the adversary", least=10)
    choose: int = setting(4000, "those that choose among models", least=10)
    validation: int = setting(5000, "faces that report", least=10)
    budgets: tuple[PositiveInt, PositiveInt] = setting((1, 9), "least and most epochs of a trial")
    drops: list[PositiveInt] = setting([7], "epochs after which the rate falls tenfold")
    adversary_trials: int = setting(20, "trials of a search for an adversary", least=1)
    adversary_budgets: tuple[PositiveInt, PositiveInt] = setting((4, 12), "least and most epochs of one of those")
    pairs: list[tuple[Task, Task]] = setting(PAIRS, "main task → private attribute")
    trials: int = setting(44, "trials of a search for a network", least=1)
    seeds: int = setting(3, "trainings of each chosen model", least=1)
    stride: int = setting(1, "the step through each defence's list of settings; 1 tries all", least=1)

    QUICK: ClassVar = {
        "width": 2,
        "hidden": 16,
        "train": 1000,
        "adversary": 250,
        "choose": 150,
        "validation": 150,
        "budgets": (2, 6),
        "drops": [5],
        "adversary_trials": 4,
        "adversary_budgets": (2, 6),
        "pairs": PAIRS[:1],
        "trials": 6,
        "seeds": 1,
        "stride": 7,
    }
    PAPER: ClassVar = {
        "width": 64,
        "pixels": 112,
        "hidden": 4096,
        "train": 86744,
        "adversary": 20000,
        "choose": 6000,
        "validation": 10954,
        "budgets": (5, 120),
        "drops": [35, 65, 95],
        "adversary_trials": 20,
        "adversary_budgets": (10, 50),
        "trials": 80,
    }
    SCALE: ClassVar = (
        "{body} of width {width}; {train:,} faces of {pixels} px; up to {budgets[1]} epochs; {trials} trials a search"
    )

    def check(self) -> None:
        self.at_least("train", self.adversary + self.choose + 10, "to leave some after 'adversary' and 'choose'")
        self.at_least("pixels", 32 if self.body == "VGG16" else 16, f"since {self.body} keeps halving them")
        if any(main == private for main, private in self.pairs):
            raise InputError(f"The size 'pairs' must list pairs of two different tasks, not {self.pairs}.")
        for name in ("budgets", "adversary_budgets"):
            if getattr(self, name)[0] > getattr(self, name)[1]:
                raise InputError(f"The size '{name}' is {getattr(self, name)}. Give the least epochs first.")

    @property
    def faces(self) -> dict[str, Any]:
        """For `lab.dataset`. The paper crops 112 pixels from 128, and a frozen network sees each face whole."""
        size = self.pixels if self.body == "DINOv2" else self.pixels * 8 // 7
        return {"size": size, "train": self.train, "validation": self.validation}

    @property
    def setup(self) -> Setup:
        unsaid = {"body"} if self.body == "VGG16" else set()  # as in the stored records
        return self.model_dump(include=set(Setup.__annotations__) - unsaid)  # type: ignore[return-value]

    @property
    def effort(self) -> Effort:
        return Effort(trials=self.adversary_trials, budgets=self.adversary_budgets)
