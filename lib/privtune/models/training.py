"""Ordinary gradient training, for source models and for the baselines that see the data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from privtune.inputs import call, explained, main_output, on_device, tensors
from privtune.models.backward import backward
from privtune.models.gradients import mixed_precision
from privtune.rows import as_rows, batches


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Make the block repeatable, on a GPU too, and leave the caller's random state as it was."""
    deterministic, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        # Reading a GPU's generator starts CUDA, which work on the CPU must not: the driver may be unusable.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            torch.manual_seed(seed)
            yield
    finally:
        torch.backends.cudnn.deterministic = deterministic


def shuffled(rows: int, batch_size: int, device: torch.device) -> list[Tensor]:
    """The row numbers of one epoch's batches, which are the same on every device."""
    order = torch.randperm(rows).to(device)
    return [order[part] for part in batches(rows, batch_size)]


def classification_loss(outputs: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy, from one logit a row or one a class."""
    outputs = main_output(outputs)
    if outputs.ndim == 1 or outputs.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(outputs.flatten(), labels.flatten().to(outputs))
    return functional.cross_entropy(outputs, labels.flatten().long())


def fit(
    model: nn.Module,
    x: Any,
    y: Any,
    optimizer: torch.optim.Optimizer,
    *,
    epochs: int,
    batch_size: int,
    seed: int = 0,
    loss: Callable[[Tensor, Tensor], Tensor] = classification_loss,
    anneal: bool = False,
    augment: Callable[[Any], Any] | None = None,
) -> None:
    """Train `model` in place, in whichever mode (train or eval) it is in.

    With `anneal` the rate climbs to the optimiser's over the first fifth of the steps, then falls to zero.
    On a GPU, images are trained on in mixed precision.
    """
    device = next(model.parameters()).device
    rows = as_rows(x, y, model).to(device)
    steps = max(epochs * len(batches(len(rows), batch_size)), 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 5 * (step + 1) / steps, 1.25 * (1 - step / steps)) if anneal else 1
    )
    with seeded(seed), torch.enable_grad():
        for _ in trange(epochs, desc="training", unit="epoch", delay=20, mininterval=5, leave=False, position=0):
            for index in shuffled(len(rows), batch_size, device):
                inputs = on_device(rows.inputs(index), device)
                optimizer.zero_grad()
                of_images = device.type == "cuda" and any(tensor.ndim == 4 for tensor in tensors(inputs))
                with mixed_precision(device) if of_images else nullcontext():
                    value = loss(_run(model, augment(inputs) if augment else inputs), rows.y[index])
                backward(value)
                optimizer.step()
                schedule.step()


def _run(model: nn.Module, inputs: Any) -> Any:
    with explained(inputs):
        return call(model, inputs)


def flip_and_shift(images: Tensor, shift: int = 2) -> Tensor:
    """Mirror half of a batch of images and move each by up to `shift` pixels, repeating the border."""
    count, _, height, width = images.shape
    offsets = torch.randint(-shift, shift + 1, (2, count, 1), device=images.device)
    down = (torch.arange(height, device=images.device) + offsets[0]).clamp(0, height - 1)
    across = (torch.arange(width, device=images.device) + offsets[1]).clamp(0, width - 1)
    across = torch.where(torch.rand(count, 1, device=images.device) < 0.5, across.flip(1), across)
    each = torch.arange(count, device=images.device)[:, None, None]
    return images.permute(0, 2, 3, 1)[each, down[:, :, None], across[:, None, :]].permute(0, 3, 1, 2)


@torch.no_grad()
def predict(model: nn.Module, x: Any, batch_size: int = 200) -> Tensor:
    """The outputs of `model`, in whichever mode it is in, for every row of `x`."""
    rows, device = as_rows(x, None, model, labelled=False), next(model.parameters()).device
    parts = (on_device(rows.inputs(part), device) for part in batches(len(rows), batch_size))
    return torch.cat([main_output(_run(model, inputs)) for inputs in parts]).cpu()
