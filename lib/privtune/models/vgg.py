"""VGG16 with batch normalisation, as an embedding network."""

from torch import nn

from privtune.models.resnet import Standardise

_STAGES = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))  # multiples of the width, and convolutions


def vgg16(width: int = 64) -> nn.Sequential:
    """Thirteen convolutions on pixels from 0 to 255. At width 64, a 112-pixel image gives 4,608 outputs."""
    layers: list[nn.Module] = [Standardise(127.5, 127.5)]
    channels = 3
    for multiple, convolutions in _STAGES:
        for _ in range(convolutions):
            convolution = nn.Conv2d(channels, multiple * width, 3, padding=1, bias=False)
            channels = multiple * width
            layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten())


def vgg16_outputs(width: int, pixels: int) -> int:
    return 8 * width * (pixels // 32) ** 2
