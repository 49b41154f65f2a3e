"""Time the `paper` profile's two inner loops on a GPU, beside plain ones. It needs only torch and privtune's core.

python benchmarks/gpu.py [--rows 5000] [--faces 12000] [--device cuda]
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import privtune as pt
from privtune.leakage.recipes import Recipe
from privtune.leakage.training import Network, Schedule, train
from privtune.models import flip_and_shift, resnet26, seeded
from privtune.models.heads import head
from privtune.models.vgg import vgg16, vgg16_outputs

RECIPE = Recipe(65, "cross-entropy", "Adam", 1e-4)
SWEEPS = {"full width": (64, False), "full width, half precision": (64, True), "an eighth of the width": (8, False)}


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def sweep(device: torch.device, rows: int, width: int, half: bool) -> tuple[float, float, float]:
    """Seconds for one LCPS sweep, plain and ours, and the widest gap between their scores. The pixels are random."""
    keys = pt.KeyParameters(resnet26(width).to(device), "norm")
    x = torch.randint(256, (rows, 32, 32, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)
    y, scores = torch.arange(rows, device=device) % 10, []
    model = copy.deepcopy(keys.model).train().to(memory_format=torch.channels_last)

    def likelihood(outputs: Tensor, labels: Tensor) -> Tensor:  # unlike accuracy, it shows any difference
        return -functional.cross_entropy(outputs, labels)

    @torch.no_grad()
    def plain(candidates: Tensor) -> list[float]:
        found = []
        for theta in candidates.to(device):
            nn.utils.vector_to_parameters(theta, keys.parameters(model))
            found.append(float(likelihood(torch.cat([model(batch) for batch in x.split(200)]), y)))
        return found

    def search_with(score: Callable[[Tensor], object]) -> None:
        search = pt.LCPS(keys)
        scores.append(torch.cat([search.tell(score(search.ask())) for _ in search.units]))

    def holder() -> pt.DataHolder:
        return pt.DataHolder(keys, x, y, metric=likelihood, digits=None, batch_stats=200)

    with torch.autocast(device.type, enabled=half):
        for score in (plain, holder()):  # warms the GPU up
            score(keys.vector().cpu()[None])
        del score
        slow, fast = seconds(lambda: search_with(plain)), seconds(lambda: search_with(holder()))
    return slow, fast, float((scores[0] - scores[1]).abs().max())


def epoch(device: torch.device, faces: int, width: int, pixels: int, hidden: int) -> tuple[float, float]:
    """Seconds for an epoch of VGG16, plain and ours. The plain loop's images are on the device too."""
    images = torch.randint(256, (faces, *[pixels * 8 // 7] * 2, 3), dtype=torch.uint8, device=device).permute(
        0, 3, 1, 2
    )
    labels = torch.arange(faces, device=device) % 2
    model = Network(vgg16(width), head("Linear", vgg16_outputs(width, pixels), 2, hidden), pixels).to(device)
    tuned = copy.deepcopy(model).to(memory_format=torch.channels_last)

    def plain(rows: int) -> None:
        optimizer = torch.optim.Adam(model.parameters(), RECIPE.learning_rate, weight_decay=RECIPE.weight_decay)
        for index in torch.randperm(rows, device=device).split(RECIPE.batch_size):
            optimizer.zero_grad()
            functional.cross_entropy(model(flip_and_shift(images[index]).contiguous()), labels[index]).backward()
            optimizer.step()

    def ours(rows: int) -> None:
        train(tuned, images[:rows], labels[:rows], RECIPE, 1, Schedule(), 0)

    for loop in (plain, ours):  # warms up on both lengths of batch
        loop(min(faces, 3 * RECIPE.batch_size + faces % RECIPE.batch_size))
    return seconds(lambda: plain(faces)), seconds(lambda: ours(faces))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rows", type=int, default=5000, help="support images of the sweep")
    parser.add_argument("--faces", type=int, default=12000, help="images of an epoch")
    options = parser.parse_args()
    device, rows, faces = options.device, options.rows, options.faces
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here. To try the script, pass --device cpu --rows 8 --faces 8.")
    print(f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print("| Work | Plain loop | privtune | Ratio |\n|---|---|---|---|")

    def line(work: str, plain: float, ours: float) -> None:
        print(f"| {work} | {plain:.2f} s | {ours:.2f} s | {plain / ours:.1f} |", flush=True)

    for name, (width, half) in SWEEPS.items():
        with seeded(0):
            *times, gap = sweep(device, rows, width, half)
        line(f"One LCPS sweep, {name}, {rows:,} images (scores differ by {gap:.0e} at most)", *times)
    line(f"One VGG16 epoch, full width, {faces:,} images of 112 px", *epoch(device, faces, 64, 112, 4096))
    line(f"One VGG16 epoch, an eighth of the width, {faces:,} images of 32 px", *epoch(device, faces, 8, 32, 128))


if __name__ == "__main__":
    main()
