import colorsys

import numpy as np
import pytest

from privtune.data.corruptions import CORRUPTIONS, corrupt
from privtune.data.images import digits

DIGITS = digits(12, 32, seed=0).x
GREY = np.full((20, 32, 32, 3), 128, np.uint8)
FIXED = {"defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_each_is_seeded_and_damages_without_destroying(name):
    original = DIGITS.copy()
    result = corrupt(original, name, seed=1)
    assert result.shape == DIGITS.shape and result.dtype == np.uint8 and np.array_equal(original, DIGITS)
    assert np.array_equal(result, corrupt(DIGITS, name, seed=1))
    assert np.array_equal(result, corrupt(DIGITS, name, seed=2)) == (name in FIXED)
    likeness = np.mean([np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(result, DIGITS, strict=True)])
    assert not np.array_equal(result, DIGITS) and likeness > 0.5


def test_noise_has_the_benchmarks_strength():
    assert corrupt(GREY, "gaussian_noise").std() / 255 == pytest.approx(0.10, rel=0.02)
    assert corrupt(GREY, "shot_noise").std() / 255 == pytest.approx((0.5 / 50) ** 0.5, rel=0.02)
    assert (corrupt(GREY, "impulse_noise") != 128).mean() == pytest.approx(0.07, rel=0.05)


@pytest.mark.parametrize("name", [name for name in CORRUPTIONS if "blur" in name] + ["elastic_transform", "pixelate"])
def test_moving_pixels_leaves_a_plain_image_plain(name):
    assert np.array_equal(corrupt(GREY, name), GREY)


def test_contrast_and_brightness():
    assert corrupt(DIGITS, "contrast")[0, ..., 0].std() == pytest.approx(0.15 * DIGITS[0, ..., 0].std(), rel=0.02)
    hue, saturation, value = colorsys.rgb_to_hsv(0.4, 0.2, 0.0)
    expected = 255 * np.array(colorsys.hsv_to_rgb(hue, saturation, value + 0.3))
    assert corrupt(np.full((1, 32, 32, 3), (102, 51, 0), np.uint8), "brightness")[0, 0, 0] == pytest.approx(
        expected, abs=1
    )
