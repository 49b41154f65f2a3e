"""Key parameters as views of one vector, so that a candidate loads in one step."""

import torch
from torch import Tensor, nn

GPU_ALIGNMENT = 16  # bytes. Some of cuDNN's kernels crash on a tensor that starts anywhere else.


class Slots:
    """Moves `parameters` into one vector, where each starts at a multiple of `alignment` bytes."""

    def __init__(self, parameters: list[nn.Parameter], alignment: int) -> None:
        first, unit = parameters[0], max(1, alignment // parameters[0].element_size())
        sizes = torch.tensor([parameter.numel() for parameter in parameters])
        gaps = -sizes % unit
        self._vector, self._places = first.new_zeros(int((sizes + gaps).sum())), None
        if gaps[:-1].any():
            shifts = (gaps.cumsum(0) - gaps).repeat_interleave(sizes)
            self._places = (torch.arange(len(shifts)) + shifts).to(first.device)
        for parameter, slot in zip(parameters, self._vector.split((sizes + gaps).tolist()), strict=True):
            parameter.data = slot[: parameter.numel()].view(parameter.shape).copy_(parameter.detach())
            parameter.requires_grad_(False)  # or autocast would keep its first value for every candidate
        self._values = self._vector[: int(sizes.sum())]

    def load(self, theta: Tensor) -> None:
        if self._places is None:
            self._values.copy_(theta)
        else:
            self._vector.index_copy_(0, self._places, theta.to(self._vector))
