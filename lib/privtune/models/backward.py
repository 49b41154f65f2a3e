"""A backward pass that keeps clear of a fault in oneDNN, PyTorch's library of CPU convolutions.

Its weight gradient of a strided 1x1 convolution on channels-last input writes past a buffer when there are fewer
channels than a vector register holds (uxlfoundation/oneDNN, issue 6035). That crashes, hangs, or gives wrong
gradients without a sign.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WIDEST_VECTOR = 16  # floats, with AVX-512


def backward(loss: Tensor, inputs: Sequence[Tensor] | None = None) -> None:
    """`loss.backward(inputs=inputs)`, with oneDNN switched off if the pass would meet its fault."""
    enabled = torch.backends.mkldnn.enabled
    if loss.is_cpu and meets_fault(loss):
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        loss.backward(inputs=inputs)
    finally:
        torch.backends.mkldnn.enabled = enabled
    torch.clear_autocast_cache()  # inside a caller's autocast, every later step would see this one's weights


def meets_fault(loss: Tensor) -> bool:
    """Reads the recorded operations, not the modules, so that a functional or transposed convolution counts too."""
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if node.name() == "ConvolutionBackward0" and max(node._saved_stride) > 1:
            weight = node._saved_weight
            if weight.requires_grad and max(weight.shape[2:]) == 1 and min(weight.shape[:2]) < _WIDEST_VECTOR:
                return True
    return False
