"""Key parameters of odd sizes in one vector."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from conftest import DEVICES
from privtune.feedback.slots import Slots


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("shapes", [[(2, 3, 3, 3), (2,), (), (5,), (4,)], [(8,), (3,)]])
def test_each_parameter_is_aligned_and_takes_its_own_values(shapes, alignment, dtype, device):
    parameters = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    before = parameters_to_vector(parameters).detach()
    slots = Slots(parameters, alignment)
    assert [each.shape for each in parameters] == shapes
    assert not any(each.data_ptr() % alignment for each in parameters)
    assert torch.equal(parameters_to_vector(parameters), before)

    slots.load(theta := torch.arange(len(before), dtype=torch.float32))
    assert torch.equal(parameters_to_vector(parameters).cpu().float(), theta)
