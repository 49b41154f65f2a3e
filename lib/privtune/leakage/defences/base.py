"""The two ways in which a defence changes a network: by training it, or by a filter."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import trange

from privtune.devices import worthwhile
from privtune.errors import InputError, TrialFailed
from privtune.leakage.defences.examples import Examples, class_numbers, filtered
from privtune.leakage.defences.modules import AsNetwork, decoder, guarded
from privtune.leakage.layers import embed, evaluating, located
from privtune.leakage.recipes import Recipe
from privtune.leakage.training import Network, trained_head
from privtune.models.training import seeded, shuffled
from privtune.rows import Rows

Place = tuple[str, str]  # a layer's name, and "input" or "output"
BATCH = 100
_HIDDEN = 128  # the width of an adversary that trains against a user's model
_WIDEST = 8192
_REFIT = Recipe(BATCH, "cross-entropy", "Adam", 1e-3, weight_decay=0.0)
_REFIT_STEPS = 600


class Defence(ABC):
    @abstractmethod
    def apply(self, network: Network, examples: Examples, hidden: int, seed: int) -> Network:
        """A new network; `network` is not changed. `hidden` is the width of any head that the defence trains."""

    def protect(
        self,
        model: nn.Module,
        x: Any,
        main: Any = None,
        private: Any = None,
        *,
        layer: str | None = None,
        at: str | None = None,
        seed: int = 0,
    ) -> nn.Module:
        """A copy of any `model`, in eval mode, whose embeddings should reveal less of `private`.

        `x`, `layer` and `at` are as for `pt.embed`. `main` and `private` are needed where the defence reads them.
        """
        with evaluating(model), seeded(seed):
            copied = copy.deepcopy(model)
            rows = Rows(x, main, labelled=main is not None, model=copied)
            place = located(copied, rows.inputs(slice(2)), layer, at)
            secret = None if private is None else rows.column(class_numbers(private, "private"), "private labels")
            return self._protected(copied, rows, None if main is None else rows.y, secret, place, seed)

    def _protected(self, model: nn.Module, rows: Rows, main: Any, private: Any, place: Place, seed: int) -> nn.Module:
        """Fine-tune by `apply`, on the CPU: on a GPU it records its steps, which not every model allows."""
        device = next(model.parameters()).device
        network: Any = AsNetwork(model.cpu(), rows, place)
        if (
            main is None
            or main.numel() != len(rows)
            or not torch.isin(main.double(), torch.arange(network.classes)).all()
        ):
            raise InputError(
                f"{type(self).__name__} trains the model, so main= must give each row one of its {network.classes} "
                "classes, by name or numbered from 0."
            )
        with torch.enable_grad():
            trained: Any = self.apply(network, Examples(torch.arange(len(rows)), main.long(), private), _HIDDEN, seed)
        if not all(parameter.isfinite().all() for parameter in trained.parameters()):
            raise InputError(f"{type(self).__name__}'s training diverged. Lower its rate, and check x for NaN.")
        return trained.model.to(device)


class Filter(Defence):
    """A defence that leaves the body alone, and passes its embeddings through one more module."""

    @abstractmethod
    def fit(self, embeddings: Any, examples: Any) -> nn.Module:
        """That module, from a tensor, array or DataFrame of `embeddings`, and on their device.

        `examples` are their `Examples`, or just their private labels.
        """

    def _protected(self, model: nn.Module, rows: Rows, main: Any, private: Any, place: Place, seed: int) -> nn.Module:
        embeddings = embed(model, rows, place[0], at=place[1]).float()
        if embeddings.shape[1] > _WIDEST:
            raise InputError(
                f"The {place[1]} of '{place[0]}' has {embeddings.shape[1]:,} values a row, and a filter takes up to "
                f"{_WIDEST:,}. Name a layer after the pooling."
            )
        with torch.enable_grad():
            module = self.fit(embeddings, Examples(embeddings, main, private)).eval()
        model = guarded(model, place, nn.Sequential(module, decoder(filtered(module, embeddings), embeddings)))
        embed(model, rows.subset(torch.arange(2)), place[0], at=place[1])  # a model may not allow its layer a wrapper
        return model

    def apply(self, network: Network, examples: Examples, hidden: int, seed: int) -> Network:
        return self.attach(network, network.embed(examples.images), examples, hidden, seed)

    def attach(self, network: Network, embeddings: Tensor, examples: Examples, hidden: int, seed: int) -> Network:
        """`apply`, for a caller that has the examples' embeddings. The result's body is the old one and the filter."""
        embeddings = embeddings.to(worthwhile(examples.images.device, embeddings.shape[1] * hidden))
        with seeded(seed):
            module = self.fit(embeddings, examples).eval()
            with torch.no_grad():
                released = module(embeddings)
        if not released.isfinite().all():
            raise TrialFailed("diverged")
        # The old head has never seen filtered embeddings, and would make every defence look worse than it is.
        centre, epochs = Centre(released), -(-_REFIT_STEPS * BATCH // len(released))
        head = trained_head(centre(released), examples.main, _REFIT, epochs, hidden, seed, balanced=False)
        defended = Network(nn.Sequential(network.body, module), nn.Sequential(centre, head), network.pixels)
        return defended.to(examples.images.device).eval()


class Centre(nn.Module):
    """Moves and scales embeddings so that those given have mean 0 and, over all their values, deviation 1."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", embeddings.mean(dim=0))
        self.register_buffer("deviation", embeddings.var(dim=0).mean().sqrt().clamp(min=1e-12))

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.deviation


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def descend(
    model: nn.Module, gradients: Callable[[Tensor], object], rows: int, rate: float, epochs: int, batch: int = BATCH
) -> None:
    """Adam on the `gradients` of each batch of row numbers, at a rate that falls evenly to zero."""
    optimizer, device = torch.optim.Adam(model.train().parameters(), rate, fused=True), next(model.parameters()).device
    for epoch in trange(epochs, desc="defending", unit="epoch", delay=20, mininterval=5, leave=False, position=0):
        for step, index in enumerate(parts := shuffled(rows, batch, device)):
            optimizer.param_groups[0]["lr"] = rate * (1 - (epoch + step / len(parts)) / epochs)
            gradients(index)
            optimizer.step()
    model.eval().zero_grad()


class Sized(nn.Module):
    """A filter whose numbers are buffers, so its state dict carries them. One that lacks them changes none."""

    def __init__(self, like: Tensor, **numbers: float) -> None:
        super().__init__()
        self._numbers = list(numbers)
        for name, value in numbers.items():
            self.register_buffer(name, like.new_tensor(value))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in self._numbers:
            state_dict.setdefault(prefix + name, self.get_buffer(name))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
