"""ResNet-26 for 32-pixel images."""

from collections import OrderedDict

from torch import Tensor, nn


class Standardise(nn.Module):
    """Bytes to roughly zero mean and unit deviation, so that images can stay uint8 until they are used."""

    def __init__(self, mean: float = 120.0, deviation: float = 64.0) -> None:
        super().__init__()
        self.mean, self.deviation = mean, deviation

    def forward(self, images: Tensor) -> Tensor:
        return (images.float() - self.mean) / self.deviation


def resnet26(width: int = 64, classes: int = 10) -> nn.Sequential:
    """Three stages of four basic blocks, `width`, twice and four times as wide, on pixels from 0 to 255.

    At the paper's width of 64 it has 8,064 normalisation parameters.
    """
    stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
    return nn.Sequential(
        OrderedDict(
            pixels=Standardise(),
            stem=stem,
            stage1=_stage(width, width),
            stage2=_stage(width, 2 * width),
            stage3=_stage(2 * width, 4 * width),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(4 * width, classes),
        )
    )


class _HalvingProjection(nn.Conv2d):
    """A 1x1 convolution of every other pixel. With `stride=2` it would meet the fault that `backward.py` describes."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, :, ::2, ::2])


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    from torchvision.models.resnet import BasicBlock  # slow to import, and `import privtune` has no use for it

    stride, shortcut = 1, None
    if inputs != outputs:
        stride = 2
        shortcut = nn.Sequential(_HalvingProjection(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs))
    first = BasicBlock(inputs, outputs, stride, shortcut)
    return nn.Sequential(first, *(BasicBlock(outputs, outputs) for _ in range(3)))
