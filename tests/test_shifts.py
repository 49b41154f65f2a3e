import numpy as np
import pytest

import privtune as pt
from privtune.data.corruptions import CORRUPTIONS, FAMILIES
from privtune.data.images import digits
from privtune.data.shifts import DEVELOPMENT, PROVIDER, RELATED, shift

IMAGES = digits(6, 32, seed=0).x


def test_the_three_sets_share_nothing():
    assert len(PROVIDER | DEVELOPMENT | CORRUPTIONS) == len(PROVIDER) + len(DEVELOPMENT) + len(CORRUPTIONS)


def test_each_family_leaves_some_shifts_out_and_keeps_some():
    assert RELATED.keys() == FAMILIES.keys()
    assert all(set() < set(names) < set(PROVIDER) for names in RELATED.values())


@pytest.mark.parametrize("name", PROVIDER | DEVELOPMENT)
def test_a_shift_is_seeded_and_changes_an_image_without_losing_it(name):
    given = IMAGES.copy()
    first, second = (shift(given, name, np.random.default_rng(0)) for _ in range(2))
    assert first.dtype == np.uint8 and np.array_equal(first, second) and np.array_equal(given, IMAGES)
    assert not np.array_equal(first, IMAGES)
    assert np.corrcoef(first.ravel(), IMAGES.ravel())[0, 1] > 0.5


def test_a_corruption_is_not_a_shift():
    with pytest.raises(pt.InputError, match="Unknown shift 'fog'"):
        shift(IMAGES, "fog", np.random.default_rng(0))
