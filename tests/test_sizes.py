import pytest

import privtune as pt
from privtune.lab import Lab
from privtune.lab.figures import pair_panels
from privtune.lab.sizes import setting
from privtune.lab.steps.adult import AdultSizes
from privtune.lab.steps.cifar_sizes import CifarSizes, RehearsalSizes
from privtune.lab.steps.face_sizes import PAIRS, FaceSizes


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        (CifarSizes, {"corruptions": ["fogg"]}, "'corruptions' cannot take 'fogg'.*'fog'"),
        (CifarSizes, {"corruptions": ["fog"]}, "'duel' has 'gaussian_noise', which 'corruptions' lacks"),
        (CifarSizes, {"queries": 10}, "'queries' is 10, and must be at least 1000, the last of 'watch'"),
        (CifarSizes, {"seeds": 1}, "'seeds' cannot take 1.*2"),
        (CifarSizes, {"suport": 100}, "no size 'suport'.* support,"),
        (CifarSizes, {"support": 6000}, "'holdout' is 5000"),
        (CifarSizes, {"source_images": 35000}, "'train_images'.*no corrupted image has trained"),
        (CifarSizes, {"duel": []}, "'duel' cannot take"),
        (CifarSizes, {"duel": ["fog", "snow", "fog"]}, "'duel' has 'fog' twice"),
        (RehearsalSizes, {"public": 25001}, "'rehearse_from' is 20000, and must be at least 20001"),
        (RehearsalSizes, {"support": 500}, "'rehearse_from' is 20000, and must be at least 24500"),
        (RehearsalSizes, {"rehearse_from": 20001}, "'source_images'.*off the holder's images"),
        (FaceSizes, {"pairs": PAIRS[:1] * 2}, "'pairs' has .* twice"),
        (AdultSizes, {"epochs": (20, 20)}, "'epochs' is .* two different"),
        (AdultSizes, {"queries": 10.5}, "'queries' cannot take 10.5"),
        (FaceSizes, {"pairs": [("age", "age")]}, "two different tasks"),
        (FaceSizes, {"pairs": [("age", "hair")]}, "'pairs' cannot take 'hair'"),
        (FaceSizes, {"train": 9000}, "'train' is 9000"),
        (FaceSizes, {"budgets": (9, 1)}, "least epochs first"),
    ],
)
def test_a_wrong_size_is_named(kind, change, named):
    with pytest.raises(pt.InputError, match=named):
        Lab("test").sizes(kind, **change)


def test_a_notebook_extends_its_family_and_a_reader_overrides_both():
    class Own(FaceSizes):
        rivals: int = setting(5, "adversaries")
        QUICK = {"rivals": 3, "trials": 6}  # noqa: RUF012

    size = Lab("test", profile="quick").sizes(Own, seeds=4, quick={"hidden": 8, "seeds": 2}, laptop={"width": 99})
    assert (size.rivals, size.trials, size.width, size.hidden, size.seeds) == (3, 6, 2, 8, 4)
    assert size.table().set_index("size").loc["rivals"].tolist() == ["3", "adversaries"]
    assert size.effort == {"trials": 4, "budgets": (2, 6)} and "body" not in size.setup


def test_the_released_form_of_sizes():
    assert Lab("test").sizes(quick={"n": 1}, laptop={"n": 2}, paper={"n": 3}).n == 2


@pytest.mark.parametrize("pairs", [1, 3, 5, 6])
def test_any_number_of_pairs_gets_its_panels(pairs):
    figure, axes = pair_panels(len(FaceSizes.of("laptop", pairs=PAIRS[:pairs]).pairs), (2, 2))
    assert len(axes) == len(figure.axes) == pairs
