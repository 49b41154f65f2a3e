"""Decode images, and make stand-in images from scikit-learn's digits."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from privtune.data.base import Part
from privtune.errors import InputError


def decode(source: bytes | Path, where: str) -> Image.Image:
    """An RGB image from a file or its bytes. `where` names it in an error."""
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError):
        raise InputError(f"{where} is not a readable image. Replace it, or get the data set again.") from None


def digits(rows: int, size: int, *, seed: int, pool: slice = slice(None)) -> Part:
    """Handwritten digits from `pool`, in random colours, as uint8 images [rows, size, size, 3]."""
    from sklearn.datasets import load_digits

    source, rng = load_digits(), np.random.default_rng(seed)
    chosen = rng.choice(np.arange(len(source.target))[pool], rows)
    grey = (Image.fromarray((image * 15).astype(np.uint8)) for image in source.images[chosen])
    ink = np.stack([image.resize((size, size), Image.Resampling.BILINEAR) for image in grey])[..., None] / 240
    paper, pen = rng.uniform(20, 70, (rows, 1, 1, 3)), rng.uniform(160, 240, (rows, 1, 1, 3))
    return Part((paper + ink * (pen - paper)).astype(np.uint8), source.target[chosen].astype(np.int64))
