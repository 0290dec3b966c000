"""A small detector in the manner of YOLOv5: SiLU layers, and three heads of three anchors."""

import torch
from shapes import CLASSES
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (8, 16, 32)
# YOLOv5's default anchors, so that any YOLOv5 decoder reads the heads.
ANCHORS = torch.tensor(
    [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]
).view(3, 3, 2)
FIELDS = 5 + len(CLASSES)  # x, y, width, height, objectness, then one score a class


def layer(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class Stage(nn.Module):
    """Halve the resolution, then one residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = layer(inputs, outputs, 3, 2)
        self.squeeze = layer(outputs, outputs // 2)
        self.expand = layer(outputs // 2, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.expand(self.squeeze(x))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(layer(3, 8, 3, 2), layer(8, 16, 3, 2))
        self.stage3, self.stage4, self.stage5 = Stage(16, 32), Stage(32, 48), Stage(48, 64)
        self.neck5 = layer(128, 48)
        self.neck4 = nn.Sequential(layer(96, 32), layer(32, 32, 3))
        self.neck3 = nn.Sequential(layer(64, 24), layer(24, 32, 3))
        self.heads = nn.ModuleList(nn.Conv2d(width, 3 * FIELDS, 1) for width in (32, 32, 48))
        for head in self.heads:
            head.bias.data.view(3, FIELDS)[:, 4] = -4  # Most cells hold no object.

    def logits(self, images: Tensor) -> list[Tensor]:
        c3 = self.stage3(self.stem(images))
        c4 = self.stage4(c3)
        c5 = self.stage5(c4)
        p5 = self.neck5(torch.cat([c5, functional.max_pool2d(c5, 5, 1, 2)], 1))
        p4 = self.neck4(torch.cat([c4, functional.interpolate(p5, scale_factor=2)], 1))
        p3 = self.neck3(torch.cat([c3, functional.interpolate(p4, scale_factor=2)], 1))
        return [head(level) for head, level in zip(self.heads, (p3, p4, p5), strict=True)]

    def forward(self, images: Tensor) -> list[Tensor]:
        return [level.sigmoid() for level in self.logits(images)]
