"""Train an embedding network with its head, in stages that resume exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from privtune.errors import TrialFailed
from privtune.files import write_atomically
from privtune.leakage.recipes import Recipe
from privtune.leakage.risk import balanced_accuracy
from privtune.models.gradients import Gradients, mixed_precision
from privtune.models.heads import head
from privtune.models.training import flip_and_shift, predict, seeded, shuffled


@dataclass(frozen=True)
class Schedule:
    """The rate over a *full* training of `epochs`, so that a short trial is the start of a long one.

    It warms up over the first 25th, and falls tenfold after each epoch in `drops`. The defaults are the authors'.
    """

    epochs: int = 120
    drops: Sequence[int] = (35, 65, 95)

    def factor(self, epoch: float) -> float:
        return min(1.0, 25 * epoch / self.epochs) * 0.1 ** sum(epoch > drop for drop in self.drops)


class Network(nn.Module):
    """A `body` that embeds crops of `pixels`, and a `head` that classifies the embedding.

    Without `pixels`, its "images" are the features of a frozen network, and are taken as they are.
    """

    def __init__(self, body: nn.Module, head: nn.Module, pixels: int | None) -> None:
        super().__init__()
        self.body, self.head, self.pixels = body, head, pixels

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self._crop(images)))

    def augmented(self, images: Tensor) -> Tensor:
        """The embeddings of random crops, for training. They are float32, since a margin head magnifies rounding."""
        if self.pixels is None:
            return self.body(images)
        crops = self._crop(flip_and_shift(images, (images.shape[-1] - self.pixels) // 2))
        with mixed_precision(images.device):
            return self.body(crops).float()

    def embed(self, images: Tensor) -> Tensor:
        """The embeddings of the centre crops, in eval mode."""
        on_gpu = isinstance(images, Tensor) and images.is_cuda  # features may be an array or a DataFrame
        return predict(self.eval().body, self._crop(images), batch_size=500 if on_gpu else 200)

    def classify(self, embeddings: Tensor) -> np.ndarray:
        return predict(self.eval().head, embeddings, batch_size=4096).argmax(dim=1).numpy()

    def _crop(self, images: Tensor) -> Tensor:
        if self.pixels is None:
            return images
        margin = (images.shape[-1] - self.pixels) // 2
        return images[:, :, margin : margin + self.pixels, margin : margin + self.pixels]


def train(
    network: Network,
    images: Tensor,
    labels: Tensor,
    recipe: Recipe,
    epochs: int,
    schedule: Schedule,
    seed: int,
    folder: Path | None = None,
) -> None:
    """Take a newly built `network` through the first `epochs` of its `schedule`.

    `images` are uint8 on the network's device, and larger than its crop. `folder` keeps the checkpoints of
    this one training, and the latest that is usable is resumed. The result is the same with or without it.
    """
    optimizer = recipe.new_optimizer(network)
    done = _resume(network, optimizer, folder, epochs) if folder else 0

    def loss(index: Tensor) -> Tensor:
        return recipe.loss_of(network.head(network.augmented(images[index]), labels[index]), labels[index])

    gradients = Gradients(loss, network.train().parameters())
    for epoch in range(done, epochs):
        with seeded(1000 * seed + epoch):
            parts, total = shuffled(len(labels), recipe.batch_size, images.device), images.new_zeros(()).float()
            for step, index in enumerate(parts, 1):
                optimizer.param_groups[0]["lr"] = recipe.learning_rate * schedule.factor(epoch + step / len(parts))
                total += gradients(index)[0]
                optimizer.step()
        if not total.isfinite():
            raise TrialFailed("diverged")
    if folder and done < epochs:
        state = {f"network.{name}": value for name, value in network.state_dict().items()}
        if epochs < schedule.epochs:
            moments = optimizer.state_dict()["state"].items()
            state |= {f"optimizer.{index}.{name}": value for index, each in moments for name, value in each.items()}
        content = safetensors.torch.save({k: v.cpu().contiguous() for k, v in state.items()}, {"format": "1"})
        write_atomically(folder / f"{epochs}.safetensors", content)
    network.eval().zero_grad()


def trained_head(
    embeddings: Tensor, labels: Tensor, recipe: Recipe, epochs: int, hidden: int, seed: int, *, balanced: bool
) -> nn.Module:
    """A new head on fixed `embeddings`, on their device. If `balanced`, every class weighs the same in its loss."""
    labels = labels.to(embeddings.device)
    weights = class_weights(labels)
    with seeded(seed):
        model = head(recipe.head, embeddings.shape[1], len(weights), hidden).to(embeddings.device)

        def loss(index: Tensor) -> Tensor:
            return recipe.loss_of(model(embeddings[index], labels[index]), labels[index], weights if balanced else None)

        optimizer, gradients = recipe.new_optimizer(model), Gradients(loss, model.parameters())
        for _ in range(epochs):
            for index in shuffled(len(labels), recipe.batch_size, embeddings.device):
                gradients(index)
                optimizer.step()
    return model.eval()


def class_weights(labels: Tensor) -> Tensor:
    counts = labels.bincount()
    return len(labels) / (len(counts) * counts.clamp(min=1))


def is_collapsed(guesses: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a model gives one answer nearly always, or is within 2 points of chance in balanced accuracy.

    Such a model leaks nothing for the worst of reasons, and would sit on every Pareto front.
    """
    one_answer = np.bincount(guesses).max() > 0.995 * len(guesses)
    return bool(one_answer or balanced_accuracy(guesses, labels) < 1 / len(np.unique(labels)) + 0.02)


def _resume(network: Network, optimizer: torch.optim.Optimizer, folder: Path, epochs: int) -> int:
    for done in range(epochs, 0, -1):
        try:
            stored = safetensors.torch.load_file(folder / f"{done}.safetensors")
        except (FileNotFoundError, SafetensorError):
            continue
        network.load_state_dict({k.removeprefix("network."): v for k, v in stored.items() if k.startswith("network.")})
        parameters = list(network.parameters())
        for key, value in stored.items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                parameter = parameters[int(index)]
                # A fused optimiser pairs a moment with its parameter by memory order, which the file does not keep.
                laid_out = torch.empty_like(parameter).copy_(value) if value.ndim else value.to(parameter.device)
                optimizer.state[parameter][name] = laid_out
        return done
    return 0
