"""IR-SE-50: a pre-activation ResNet with squeeze and excitation, as an embedding network."""

import torch
from torch import Tensor, nn

from privtune.models.resnet import Standardise

OUTPUTS = 512
_BLOCKS = (3, 4, 14, 3)


def ir_se_50(width: int = 64, pixels: int = 112) -> nn.Sequential:
    """Four stages that each halve the image, from `width` to eight times as wide, on pixels from 0 to 255."""
    layers = [Standardise(127.5, 127.5), _convolution(3, width), nn.BatchNorm2d(width), _PReLU(width)]
    channels = width
    for stage, blocks in enumerate(_BLOCKS):
        layers.append(_Block(channels, channels := width * 2**stage, stride=2))
        layers += [_Block(channels, channels, stride=1) for _ in range(blocks - 1)]
    embedding = nn.Linear(channels * (pixels // 16) ** 2, OUTPUTS)
    return nn.Sequential(
        *layers, nn.BatchNorm2d(channels), nn.Dropout(), nn.Flatten(), embedding, nn.BatchNorm1d(OUTPUTS)
    )


class _PReLU(nn.PReLU):
    """On a CPU, torch's own backward pass for this would take a quarter of a narrow network's training."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return super().forward(x)
        return torch.addcmul(positive := x.relu(), x - positive, self.weight[:, None, None])


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride, squeezed = stride, max(2, outputs // 16)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
        self.residual = nn.Sequential(
            *(nn.BatchNorm2d(inputs), _convolution(inputs, outputs), _PReLU(outputs)),
            *(_convolution(outputs, outputs, stride), nn.BatchNorm2d(outputs)),
        )
        self.gate = nn.Sequential(
            nn.Linear(outputs, squeezed, bias=False), nn.ReLU(), nn.Linear(squeezed, outputs, bias=False), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.residual(x)
        kept = self.shortcut(x if self.stride == 1 else x[:, :, :: self.stride, :: self.stride])
        return residual * self.gate(residual.mean(dim=(2, 3)))[:, :, None, None] + kept


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
