"""The sizes that the CIFAR experiments share."""

from typing import Any, ClassVar, Literal, TypeAlias

from pydantic import PositiveFloat, PositiveInt

from privtune.data.corruptions import CORRUPTIONS
from privtune.data.shifts import DEVELOPMENT
from privtune.errors import InputError
from privtune.lab.sizes import Sizes, setting

Corruption: TypeAlias = Literal[tuple(CORRUPTIONS)]  # type: ignore[valid-type]


class CifarSizes(Sizes):
    width: int = setting(8, "channels in ResNet-26's first stage", least=1)
    train_images: int = setting(40000, "CIFAR-10 training images that are read", least=1)
    test_images: int = setting(1000, "clean images that test the source network", least=1)
    source_images: int = setting(30000, "the first training images, which train it", least=2)
    epochs: int = setting(20, "epochs of that training", least=1)
    official: bool = setting(False, "use CIFAR-10-C; otherwise the last training images are corrupted here")
    support: int = setting(5000, "corrupted images that the holder scores", least=2)
    holdout: int = setting(5000, "corrupted images that judge the result", least=2)
    batch_stats: int = setting(200, "images that share their batch statistics", least=2)
    corruptions: list[Corruption] = setting(list(CORRUPTIONS), "the holder's shifts")
    duel: list[Corruption] = setting(["gaussian_noise"], "those on which the slow searches run too")
    queries: int = setting(1000, "the budget of LCPS", least=2)
    slow_queries: int = setting(1000, "the budget of PPS and RS")
    watch: list[PositiveInt] = setting([100, 300, 1000], "queries after which holdout error is recorded")
    seeds: int = setting(3, "seeds, where a run is repeated", least=2)

    QUICK: ClassVar = {
        "width": 4,
        "train_images": 500,
        "test_images": 100,
        "source_images": 400,
        "epochs": 4,
        "support": 10,
        "holdout": 50,
        "batch_stats": 10,
        "corruptions": ["gaussian_noise", "fog"],
        "queries": 20,
        "slow_queries": 30,
        "watch": [10],
        "seeds": 2,
    }
    PAPER: ClassVar = {
        "width": 64,
        "train_images": 50000,
        "test_images": 10000,
        "source_images": 50000,
        "epochs": 200,
        "official": True,
        "duel": list(CORRUPTIONS),
        "slow_queries": 3000,
    }
    SCALE: ClassVar = "ResNet-26 of width {width}; {support:,} support and {holdout:,} holdout images"

    def check(self) -> None:
        self.among("duel", "corruptions")
        self.at_least("holdout", self.support, "since the support set is drawn from as many images")
        needed = self.source_images + (0 if self.official else 2 * self.holdout)
        self.at_least("train_images", needed, "so that no corrupted image has trained the network")
        self.at_least("queries", max(self.watch), "the last of 'watch'")
        self.at_least("slow_queries", max(*self.watch, 126 * self.width // 32 * 2), "for 'watch' and a batch of PPS")

    @property
    def images(self) -> dict[str, Any]:
        """For `lab.dataset`."""
        return {"train": self.train_images, "test": self.test_images}

    @property
    def training(self) -> dict[str, Any]:
        """For `pretrain`."""
        return {"width": self.width, "rows": self.source_images, "epochs": self.epochs}

    @property
    def rows(self) -> dict[str, Any]:
        """For `adapt`."""
        return {"support": self.support, "holdout": self.holdout, "batch_stats": self.batch_stats}

    @property
    def origin(self) -> str:
        return "Official CIFAR-10-C" if self.official else "Our own corruptions, not the official CIFAR-10-C"


class RehearsalSizes(CifarSizes):
    """For guided search, whose provider learns directions and rehearses on its own training images."""

    public: int = setting(25000, "the first training images, on which directions are learnt", least=2)
    lesson_batch: int = setting(50, "the images in one step of that", least=2)
    rehearse_from: int = setting(20000, "the first training image of a rehearsal's support set", least=0)
    rehearse_on: int = setting(5000, "the images after that set, which judge a rehearsal", least=2)
    rehearsals: list[str] = setting(["mosaic", "low_rank", "reflection", "crystallise"], "the development shifts")
    guided_queries: int = setting(100, "the budget of guided search", least=10)
    tent_rates: list[PositiveFloat] = setting([0.0001, 0.0003, 0.001, 0.003, 0.01], "the rates that Tent chooses from")

    QUICK: ClassVar = {"public": 20, "lesson_batch": 10, "rehearse_from": 340, "rehearse_on": 20}
    QUICK |= {"rehearsals": ["mosaic"], "guided_queries": 10, "tent_rates": [0.001, 0.01]}
    PAPER: ClassVar = {"public": 40000, "lesson_batch": 200, "rehearse_from": 40000, "rehearsals": list(DEVELOPMENT)}

    def check(self) -> None:
        super().check()
        self.at_least("rehearse_from", self.public - self.support, "so that no image of 'public' judges a rehearsal")
        rehearsed = self.rehearse_from + self.support + self.rehearse_on
        self.at_least("source_images", rehearsed, "to keep the provider off the holder's images")
        if unknown := set(self.rehearsals) - set(DEVELOPMENT):
            raise InputError(f"The size 'rehearsals' has {unknown}. Choose from: {', '.join(DEVELOPMENT)}.")

    @property
    def lesson(self) -> dict[str, Any]:
        """For `learn` and `learn_pooled`."""
        return {"rows": self.public, "rate": 0.03, "batch_size": self.lesson_batch}

    @property
    def rehearsal(self) -> dict[str, Any]:
        """For `develop`, on top of `rows`."""
        return {"first": self.rehearse_from, "holdout": self.rehearse_on}

    def guided_call(self, corruption: str) -> dict[str, Any]:
        """For `score`. Guided search is watched on the way, where the slow searches are too."""
        stops = [n for n in (10, 30, 60) if n < self.guided_queries]
        return {"corruption": corruption, "watch": stops if corruption in self.duel else []}
