"""Image shifts for guided search: those that the provider learns from, and those on which settings are chosen.

The two sets share no shift with each other or with CIFAR-10-C's 15 corruptions. Speckle, Gaussian blur, spatter and
saturate take their names from the four that the benchmark sets aside for validation; the code and constants are ours.
Each takes floats in [0, 1] of shape [rows, height, width, 3], and a generator.
"""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from privtune.data.corruptions import as_bytes, smooth
from privtune.errors import InputError


def shift(images: np.ndarray, name: str, rng: Generator) -> np.ndarray:
    """Shifted copies of square uint8 `images` [rows, size, size, 3]."""
    known = PROVIDER | DEVELOPMENT
    if name not in known:
        raise InputError(f"Unknown shift '{name}'. Choose from: {', '.join(known)}.")
    return as_bytes(known[name](images.astype(np.float32) / 255, rng))


def speckle(x: np.ndarray, rng: Generator) -> np.ndarray:
    return x * (1 + 0.25 * rng.standard_normal(x.shape, np.float32))


def dither(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Four levels a channel, by Bayer's ordered thresholds."""
    tile = np.array([[0, 2], [3, 1]])
    thresholds = (np.kron(np.ones((2, 2)), 4 * tile) + np.kron(tile, np.ones((2, 2))) + 0.5) / 16
    down, across = _grid(x)
    return np.floor(3 * x + thresholds[down % 4, across % 4][..., None]) / 3


def gratings(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Three coloured plane waves, as from electrical interference."""
    down, across = _grid(x)
    for _ in range(3):
        wave = np.sin(_each(x, rng, -np.pi, np.pi) * down + _each(x, rng, 0, np.pi) * across + _each(x, rng, 0, 6.3))
        x = x + wave[..., None] * rng.uniform(-0.12, 0.12, (len(x), 1, 1, 3))
    return x


def sharpen(x: np.ndarray, rng: Generator) -> np.ndarray:
    return x + 3 * (x - smooth(x, 0.8))


def gaussian_blur(x: np.ndarray, rng: Generator) -> np.ndarray:
    return smooth(x, 1.1)


def median(x: np.ndarray, rng: Generator) -> np.ndarray:
    """The median of three pixels down, then of three across."""
    for axis in (1, 2):
        before, after = (x.take(np.arange(x.shape[axis]) + step, axis, mode="clip") for step in (-1, 1))
        x = x.clip(np.minimum(before, after), np.maximum(before, after))
    return x


def ghosting(x: np.ndarray, rng: Generator) -> np.ndarray:
    """A double exposure, with the copy two or three pixels away."""
    (down, across), angle, distance = _grid(x), _each(x, rng, 0, 2 * np.pi), _each(x, rng, 2, 3)
    return (x + _nearest(x, down + distance * np.sin(angle), across + distance * np.cos(angle))) / 2


def spatter(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Opaque drops of one shade on the lens."""
    field = smooth(rng.standard_normal((*x.shape[:3], 1), np.float32), 0.9)
    cover = (3 * (field / field.std() - 1.2)).clip(0, 1)
    return x + cover * (_each(x, rng, 0.1, 1)[..., None] - x)


def scratches(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Five pale straight lines."""
    down, across = _grid(x) - x.shape[1] / 2
    for _ in range(5):
        angle, offset = _each(x, rng, 0, np.pi), x.shape[1] * _each(x, rng, -0.45, 0.45)
        cover = (1 - abs(down * np.sin(angle) + across * np.cos(angle) - offset)).clip(0, 0.7)
        x = x + cover[..., None] * (1 - x)
    return x


def gamma(x: np.ndarray, rng: Generator) -> np.ndarray:
    return x**0.35


def shading(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Light that falls off from one side to the other."""
    (down, across), angle = _grid(x) / x.shape[1] - 0.5, _each(x, rng, 0, 2 * np.pi)
    return x * (0.55 + down * np.sin(angle) + across * np.cos(angle)).clip(0.1, 1)[..., None]


def saturate(x: np.ndarray, rng: Generator) -> np.ndarray:
    grey = x.mean(axis=-1, keepdims=True)
    return grey + 4 * (x - grey)


def posterise(x: np.ndarray, rng: Generator) -> np.ndarray:
    return np.round(4 * x) / 4


def row_jitter(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Each row slips sideways by up to a pixel, as on a worn video tape."""
    down, across = _grid(x)
    return _nearest(x, down, across + rng.integers(-1, 2, (*x.shape[:2], 1)))


def rotate(x: np.ndarray, rng: Generator) -> np.ndarray:
    """A turn of up to 20 degrees, without interpolation."""
    return _turned(x, np.radians(_each(x, rng, -20, 20)))


def mosaic(x: np.ndarray, rng: Generator) -> np.ndarray:
    """A sensor's colour filter shows through: each pixel favours one channel, in a random pattern."""
    return x * (0.7 + 0.75 * np.eye(3, dtype=x.dtype)[rng.integers(3, size=x.shape[:3])])


def low_rank(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Each channel keeps its five largest singular values."""
    left, values, right = np.linalg.svd(x.transpose(0, 3, 1, 2))
    return ((left[..., :5] * values[..., None, :5]) @ right[..., :5, :]).transpose(0, 2, 3, 1)


def reflection(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Another of the images, upside down, as if seen in a window."""
    return 0.65 * x + 0.35 * x[rng.permutation(len(x)), ::-1]


def erosion(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Dark areas spread by a pixel."""
    return ndimage.minimum_filter(x, (1, 3, 3, 1))


def banding(x: np.ndarray, rng: Generator) -> np.ndarray:
    """Each column has its own offset in each channel, as from a scanner's uneven sensors."""
    return x + rng.uniform(-0.15, 0.15, (len(x), 1, *x.shape[2:]))


def crystallise(x: np.ndarray, rng: Generator) -> np.ndarray:
    """A third of the pixels stay, and every other takes the colour of the nearest of those."""
    lost = rng.random(x.shape[:3]) > 1 / 3
    nearest = (ndimage.distance_transform_edt(each, return_distances=False, return_indices=True) for each in lost)
    return _nearest(x, *np.stack(list(nearest), axis=1))


def mesh(x: np.ndarray, rng: Generator) -> np.ndarray:
    """A dark wire screen in front of the lens."""
    down, across = (place + rng.integers(5, size=(len(x), 1, 1)) for place in _grid(x))
    return x * np.where((down % 5 == 0) | (across % 5 == 0), 0.75, 1)[..., None]


PROVIDER = {
    function.__name__: function
    for function in (
        *(speckle, dither, gratings, sharpen, gaussian_blur, median, ghosting, spatter),
        *(scratches, gamma, shading, saturate, posterise, row_jitter, rotate),
    )
}
DEVELOPMENT = {
    function.__name__: function for function in (mosaic, banding, crystallise, mesh, low_rank, erosion, reflection)
}

# For each family of corruptions, the provider's shifts that damage an image in a like way to any of its members.
RELATED = {
    "noise": ("speckle", "dither", "gratings", "sharpen", "spatter", "posterise"),
    "blur": ("gaussian_blur", "median", "ghosting", "row_jitter", "rotate"),
    "weather": ("spatter", "scratches", "gamma", "shading"),
    "digital": ("gaussian_blur", "median", "gamma", "shading", "saturate", "posterise", "row_jitter", "rotate"),
}


def _grid(x: np.ndarray) -> np.ndarray:
    """Each pixel's row and column, [2, size, size]."""
    return np.indices(x.shape[1:3])


def _each(x: np.ndarray, rng: Generator, low: float, high: float) -> np.ndarray:
    """A uniform draw for each image, [rows, 1, 1]."""
    return rng.uniform(low, high, (len(x), 1, 1))


def _nearest(x: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """The pixels nearest to those positions, with the border repeated."""
    down, across = (np.rint(place).astype(int).clip(0, x.shape[1] - 1) for place in (down, across))
    return x[np.arange(len(x))[:, None, None], down, across]


def _turned(x: np.ndarray, angle: np.ndarray) -> np.ndarray:
    centre = (x.shape[1] - 1) / 2
    (down, across), cos, sin = _grid(x) - centre, np.cos(angle), np.sin(angle)
    return _nearest(x, centre + down * cos - across * sin, centre + down * sin + across * cos)
