"""A FairFace search as SMAC's and PyTorch's tutorials would write it.

It has the library's networks, optimisers, schedule and rows, with the images decoded in memory. It differs in four
ways: SMAC's own `optimize`, a DataLoader that augments each image, every trial trained from scratch, and an
adversary that runs the frozen backbone in each epoch.
"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from smac import MultiFidelityFacade, Scenario
from smac.multi_objective.parego import ParEGO
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from measure import Settings
from privtune.lab.steps.faces import Bench
from privtune.leakage.recipes import Recipe, table_1
from privtune.leakage.risk import risk
from privtune.leakage.training import Network, Schedule
from privtune.models import seeded
from privtune.models.heads import head


class Images(Dataset):
    def __init__(self, images: Tensor, labels: np.ndarray, transform: Callable[[Tensor], Tensor]) -> None:
        self.images, self.labels, self.transform = images, torch.from_numpy(labels), transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.images[index]), self.labels[index]


class StockSearch:
    """`seconds` collects the time of training the networks and the adversaries, and `epochs` the networks' epochs."""

    def __init__(self, bench: Bench, private: str, adversary: Recipe, adversary_epochs: int, clock: Settings) -> None:
        self.bench, self.private, self.adversary, self.adversary_epochs = bench, private, adversary, adversary_epochs
        self.timed, self.seconds, self.epochs = clock.timed, Counter[str](), 0

    def run(self, trials: int, folder: Path) -> int:
        """Search, and return how many trials finished."""
        low, high = self.bench.setup["budgets"]
        scenario = Scenario(
            table_1(),
            objectives=["error", "risk"],
            deterministic=True,
            n_trials=trials,
            min_budget=low,
            max_budget=high,
            crash_cost=[1.0, 1.0],
            seed=self.bench.seed,
            output_directory=folder,
        )
        facade = MultiFidelityFacade(
            scenario,
            self.objective,
            # The default selection fails an assertion with two objectives.
            intensifier=MultiFidelityFacade.get_intensifier(scenario, incumbent_selection="highest_budget"),
            multi_objective_algorithm=ParEGO(scenario),
            logging_level=False,
            overwrite=True,
        )
        facade.optimize()
        # SMAC swallows an objective's errors, and a baseline that crashed would pass for a fast one.
        for trial in facade.runhistory.values():
            if "traceback" in trial.additional_info:
                raise RuntimeError(trial.additional_info["traceback"])
        return facade.runhistory.finished

    def objective(self, config: Any, seed: int = 0, budget: float = 1) -> dict[str, float]:
        recipe = Recipe.of({name: v.item() if isinstance(v, np.generic) else v for name, v in config.items()})
        network = self.bench.build(recipe)
        with seeded(self.bench.seed):
            seconds, finite = self.timed(lambda: self.train(network, recipe, round(budget)))
            self.seconds["networks"] += seconds
            if not finite:
                return {"error": 1.0, "risk": 1.0}
            with torch.no_grad():
                unseen = torch.cat([embed(network.eval(), x) for x, _ in self.loader("choose", self.private, 200)])
            seconds, adversary = self.timed(lambda: self.train_adversary(network, unseen.shape[1]))
            self.seconds["adversaries"] += seconds
        labels = self.bench.sets["choose"].labels
        with torch.no_grad():
            main, private = (model(unseen).argmax(dim=1).numpy() for model in (network.head, adversary.eval()))
        return {"error": float((main != labels[self.bench.main]).mean()), "risk": risk(private, labels[self.private])}

    def loader(self, rows: str, attribute: str, batch_size: int) -> DataLoader:
        faces, pixels = self.bench.sets[rows], self.bench.setup["pixels"]
        augment = transforms.Compose([transforms.RandomCrop(pixels), transforms.RandomHorizontalFlip()])
        transform = augment if rows == "network" else transforms.CenterCrop(pixels)
        images, training = Images(faces.images, faces.labels[attribute], transform), rows != "choose"
        return DataLoader(images, batch_size, shuffle=training, drop_last=training and len(images) % batch_size == 1)

    def train(self, network: Network, recipe: Recipe, epochs: int) -> bool:
        """Whether the loss stayed finite."""
        optimizer, loader = recipe.new_optimizer(network), self.loader("network", self.bench.main, recipe.batch_size)
        schedule = Schedule(self.bench.full, self.bench.setup["drops"])
        for epoch in range(epochs):
            self.epochs += 1
            for step, (x, y) in enumerate(loader, 1):
                optimizer.param_groups[0]["lr"] = recipe.learning_rate * schedule.factor(epoch + step / len(loader))
                loss = recipe.loss_of(network.head(embed(network, x), y), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if not loss.isfinite():
                return False
        return True

    def train_adversary(self, network: Network, width: int) -> nn.Module:
        recipe, loader = self.adversary, self.loader("adversary", self.private, self.adversary.batch_size)
        counts = torch.from_numpy(np.bincount(self.bench.sets["adversary"].labels[self.private]))
        model = head(recipe.head, width, len(counts), self.bench.setup["hidden"])
        optimizer, weights = recipe.new_optimizer(model), counts.sum() / (len(counts) * counts.clamp(min=1))
        for _ in range(self.adversary_epochs):
            for x, y in loader:
                with torch.no_grad():
                    embeddings = embed(network, x)
                optimizer.zero_grad()
                recipe.loss_of(model(embeddings, y), y, weights).backward()
                optimizer.step()
        return model


def embed(network: Network, images: Tensor) -> Tensor:
    return network.body(images.contiguous(memory_format=torch.channels_last))
