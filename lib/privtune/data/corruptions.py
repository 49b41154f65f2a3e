"""Seeded, batched versions of CIFAR-10-C's 15 corruptions (Hendrycks and Dietterich, 2019), at severity 5.

They use the benchmark's constants for 32-pixel images, but are not its images: the random draws differ, and
frost is a generated texture where the benchmark crops photographs.
Each takes floats in [0, 1] of shape [rows, height, width, 3], and a generator.
"""

import io
from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from torch.nn import functional

from privtune.errors import InputError

_BATCH = 500


def corrupt(images: np.ndarray, name: str, seed: int = 0) -> np.ndarray:
    """Corrupted copies of square uint8 `images` [rows, size, size, 3]."""
    if name not in CORRUPTIONS:
        raise InputError(f"Unknown corruption '{name}'. Choose from: {', '.join(CORRUPTIONS)}.")
    rng = np.random.default_rng([seed, *name.encode()])
    batches = (images[start : start + _BATCH].astype(np.float32) / 255 for start in range(0, len(images), _BATCH))
    return np.concatenate([as_bytes(CORRUPTIONS[name](batch, rng)) for batch in batches])


def gaussian_noise(x: np.ndarray, rng: Generator) -> np.ndarray:
    return x + rng.normal(0, 0.10, x.shape)


def shot_noise(x: np.ndarray, rng: Generator) -> np.ndarray:
    return rng.poisson(50 * x) / 50


def impulse_noise(x: np.ndarray, rng: Generator) -> np.ndarray:
    return np.where(rng.random(x.shape) < 0.07, rng.integers(2, size=x.shape), x)


def defocus_blur(x: np.ndarray, rng: Generator) -> np.ndarray:
    # On the pixel grid a disk of radius 1.5 is a 3 by 3 square, and smoothing it by 0.1 changes nothing.
    return ndimage.uniform_filter(x, (1, 3, 3, 1), mode="mirror")


def glass_blur(x: np.ndarray, rng: Generator) -> np.ndarray:
    x, each, inner = smooth(x, 0.4), np.arange(len(x)), range(x.shape[1] - 1, 1, -1)
    for row in [*inner, *inner]:
        for column in inner:
            up, left = rng.integers(2, size=(2, len(x)))
            x[:, row, column] = x[each, row - up, column - left]
    return smooth(x, 0.4)


def motion_blur(x: np.ndarray, rng: Generator) -> np.ndarray:
    return _streak(x, 9, 2.5, rng.uniform(-45, 45, len(x)))


def zoom_blur(x: np.ndarray, rng: Generator) -> np.ndarray:
    return (x + sum(_zoom(x, percent / 100) for percent in range(100, 126))) / 27


def snow(x: np.ndarray, rng: Generator) -> np.ndarray:
    flakes = _zoom(rng.normal(0.3, 0.3, (*x.shape[:3], 1)), 1.25)
    flakes = _streak(np.where(flakes < 0.65, 0, flakes.clip(max=1)), 14, 12, rng.uniform(-135, -45, len(x)))
    grey = (x * (0.299, 0.587, 0.114)).sum(axis=-1, keepdims=True)
    return 0.8 * x + 0.2 * np.maximum(x, 1.5 * grey + 0.5) + flakes + flakes[:, ::-1, ::-1]


def frost(x: np.ndarray, rng: Generator) -> np.ndarray:
    shape = (*x.shape[:3], 1)
    veins = sum(np.exp(-3 * abs(_unit_field(shape, scale, rng))) for scale in (0.8, 1.6, 3.2)) / 2
    ice = rng.uniform(0.25, 0.55, (len(x), 1, 1, 1)) + 0.5 * veins + 0.08 * _unit_field(shape, 5, rng)
    return 0.75 * x + 0.45 * ice.clip(0, 1) * (0.85, 0.94, 1.0)


def fog(x: np.ndarray, rng: Generator) -> np.ndarray:
    brightest = x.max(axis=(1, 2, 3), keepdims=True)
    return (x + 1.5 * _diamond_square(len(x), x.shape[1], 1.75, rng)[..., None]) * brightest / (brightest + 1.5)


def brightness(x: np.ndarray, rng: Generator) -> np.ndarray:
    # Raising V at a fixed hue and saturation scales all three channels alike. Black has no hue and turns grey.
    value = x.max(axis=-1, keepdims=True)
    return np.where(value > 0, x / np.maximum(value, 1e-6), 1) * np.minimum(value + 0.3, 1)


def contrast(x: np.ndarray, rng: Generator) -> np.ndarray:
    mean = x.mean(axis=(1, 2), keepdims=True)
    return mean + 0.15 * (x - mean)


def elastic_transform(x: np.ndarray, rng: Generator) -> np.ndarray:
    rows, size = x.shape[:2]
    pixels = np.stack([*np.meshgrid(np.arange(size), np.arange(size)), np.ones((size, size))], axis=-1)
    corners = size // 2 + size // 3 * np.array([[1, 1], [1, -1], [-1, -1]])
    moved = np.concatenate([corners + rng.uniform(-0.96, 0.96, (rows, 3, 2)), np.ones((rows, 3, 1))], axis=-1)
    back = np.linalg.solve(moved, np.broadcast_to(corners, (rows, 3, 2)))
    shifts = 3.2 * smooth(rng.uniform(-1, 1, (rows, size, size, 2)), 0.96, "reflect")
    return _sample(_sample(x, pixels @ back[:, None]), pixels[..., :2] + shifts)


def pixelate(x: np.ndarray, rng: Generator) -> np.ndarray:
    size, small, box = x.shape[1], int(0.65 * x.shape[1]), Image.Resampling.BOX
    return _with_pillow(x, lambda image: image.resize((small, small), box).resize((size, size), box))


def jpeg_compression(x: np.ndarray, rng: Generator) -> np.ndarray:
    def compressed(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=40)
        return Image.open(file)

    return _with_pillow(x, compressed)


FAMILIES = {
    "noise": (gaussian_noise, shot_noise, impulse_noise),
    "blur": (defocus_blur, glass_blur, motion_blur, zoom_blur),
    "weather": (snow, frost, fog, brightness),
    "digital": (contrast, elastic_transform, pixelate, jpeg_compression),
}
CORRUPTIONS = {function.__name__: function for family in FAMILIES.values() for function in family}


def as_bytes(x: np.ndarray) -> np.ndarray:
    return (255 * x.clip(0, 1)).round().astype(np.uint8)


def _with_pillow(x: np.ndarray, change: Callable[[Image.Image], Image.Image]) -> np.ndarray:
    return np.stack([np.asarray(change(Image.fromarray(image))) for image in as_bytes(x)]) / 255


def smooth(x: np.ndarray, deviation: float, border: str = "nearest") -> np.ndarray:
    return ndimage.gaussian_filter(x, (0, deviation, deviation, 0), mode=border)


def _unit_field(shape: tuple[int, ...], scale: float, rng: Generator) -> np.ndarray:
    field = smooth(rng.normal(size=shape), scale, "wrap")
    return field / field.std(axis=(1, 2), keepdims=True)


def _zoom(x: np.ndarray, factor: float) -> np.ndarray:
    """A bilinear zoom into the centre. It is linear along each axis, so it is one small matrix, applied twice."""
    size = x.shape[1]
    kept = int(np.ceil(size / factor))
    matrix = ndimage.zoom(np.eye(size, dtype=x.dtype)[(size - kept) // 2 :][:kept], (factor, 1), order=1)
    matrix = matrix[(len(matrix) - size) // 2 :][:size]
    return np.einsum("ih,nhwc,jw->nijc", matrix, x, matrix, optimize=True)


def _streak(x: np.ndarray, radius: int, deviation: float, degrees: np.ndarray) -> np.ndarray:
    """Smear each image to one side, along its own angle, with half a Gaussian."""
    size, each, steps = x.shape[1], np.arange(len(x))[:, None, None], np.arange(2 * radius + 1)
    weights, angles, total = (np.exp(-0.5 * (steps / deviation) ** 2), np.radians(degrees)[:, None], np.zeros_like(x))
    for step, weight in zip(steps, weights / weights.sum(), strict=True):
        down, across = (
            (np.arange(size) + np.rint(step * slope).astype(int)).clip(0, size - 1)
            for slope in (np.sin(angles), np.cos(angles))
        )
        total += float(weight) * x[each, down[:, :, None], across[:, None, :]]
    return total


def _sample(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Bilinear samples of each image at (column, row) `positions`, with a mirrored border."""
    grid = torch.from_numpy(2 * positions / (x.shape[1] - 1) - 1).float()
    images = torch.from_numpy(x).permute(0, 3, 1, 2)
    return functional.grid_sample(images, grid, "bilinear", "reflection", True).permute(0, 2, 3, 1).numpy()


def _diamond_square(rows: int, size: int, decay: float, rng: Generator) -> np.ndarray:
    """Fractal maps in [0, 1]. As in the benchmark, the roughness falls by the square of `decay` at each halving."""
    field, roughness = np.zeros((rows, 1, 1)), 1.0

    def rough(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first + second) / 4 + rng.uniform(-roughness, roughness, first.shape)

    while field.shape[1] < size:
        across, down = field + np.roll(field, -1, 2), field + np.roll(field, -1, 1)
        centres = rough(across, np.roll(across, -1, 1))
        finer = np.empty((rows, 2 * field.shape[1], 2 * field.shape[1]))
        finer[:, ::2, ::2], finer[:, 1::2, 1::2] = field, centres
        finer[:, ::2, 1::2] = rough(across, centres + np.roll(centres, 1, 1))
        finer[:, 1::2, ::2] = rough(down, centres + np.roll(centres, 1, 2))
        field, roughness = finer, roughness / decay**2
    field = field[:, :size, :size] - field.min(axis=(1, 2), keepdims=True)
    return field / field.max(axis=(1, 2), keepdims=True)
