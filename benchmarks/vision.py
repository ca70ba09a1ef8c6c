"""Convolutional networks for `benchmarks.models`, with the layers and sizes of the published ones."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BRANCH_SCALE = 0.1  # at 1, a ResNet's first gradients are so ill-conditioned that no 16-bit result resembles them


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class Moved(nn.Sequential):
    """Its layers see the channels as the last axis."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Joined(nn.Sequential):
    """Appends its result to its input's channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


class Scale(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((channels,), BRANCH_SCALE))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


def _conv(inputs: int, outputs: int, taps: int, stride: int = 1, bias: bool = False) -> nn.Module:
    return nn.Conv2d(inputs, outputs, taps, stride, taps // 2, bias=bias)


def _normed(inputs: int, outputs: int, taps: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(inputs, outputs, taps, stride), nn.BatchNorm2d(outputs))


def _stem() -> list[nn.Module]:
    return [_normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]


def resnet50(tiny: bool) -> nn.Module:
    layers, channels = _stem(), 64
    for stage, count in enumerate((1, 1) if tiny else (3, 4, 6, 3)):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            inner = _normed(channels, width, 1), nn.ReLU(), _normed(width, width, 3, stride), nn.ReLU()
            shortcut = None if block else _normed(channels, 4 * width, 1, stride)
            last = _normed(width, channels := 4 * width, 1)
            nn.init.constant_(last[1].weight, BRANCH_SCALE)
            layers += [Residual(nn.Sequential(*inner, last), shortcut), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def convnext_tiny(tiny: bool) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), Moved(nn.LayerNorm(96))]
    for stage, count in enumerate((1, 1) if tiny else (3, 3, 9, 3)):
        width = 96 << stage
        if stage:
            layers += [Moved(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, 2)]
        for _ in range(count):
            mlp = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), Scale(width)
            layers.append(Residual(nn.Sequential(nn.Conv2d(width, width, 7, padding=3, groups=width), Moved(*mlp))))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(width), nn.Linear(width, 1000))


def densenet121(tiny: bool) -> nn.Module:
    def activated(inputs: int, outputs: int, taps: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(inputs), nn.ReLU(), _conv(inputs, outputs, taps)]

    layers, channels = _stem(), 64
    for stage, count in enumerate((2, 1) if tiny else (6, 12, 24, 16)):
        if stage:
            layers += [*activated(channels, channels := channels // 2, 1), nn.AvgPool2d(2)]
        layers += [Joined(*activated(channels + 32 * k, 128, 1), *activated(128, 32, 3)) for k in range(count)]
        channels += 32 * count
    head = nn.BatchNorm2d(channels), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return nn.Sequential(*layers, *head)


class TimedBlock(nn.Module):
    """The residual block of a diffusion model, which adds an embedding of the time step between its convolutions."""

    def __init__(self, inputs: int, outputs: int, embedding: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), _conv(width, outputs, 3, bias=True))
            for width in (inputs, outputs)
        )
        self.time = nn.Linear(embedding, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else _conv(inputs, outputs, 1, bias=True)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.second(self.first(x) + self.time(time)[:, :, None, None]) + self.shortcut(x)


class UNet(nn.Module):
    """The convolutional part of a diffusion U-Net: it has no attention."""

    def __init__(self, tiny: bool) -> None:
        super().__init__()
        widths, embedding = (32, 64) if tiny else (128, 256, 256, 512), 512
        pairs = list(itertools.pairwise((widths[0], *widths)))
        self.time = nn.Parameter(torch.randn(1, embedding))
        self.first = _conv(3, widths[0], 3, bias=True)
        self.down = nn.ModuleList(TimedBlock(narrow, wide, embedding) for narrow, wide in pairs)
        self.shrink = nn.ModuleList(_conv(width, width, 3, 2, bias=True) for width in widths)
        self.middle = TimedBlock(widths[-1], widths[-1], embedding)
        self.grow = nn.ModuleList(_conv(width, width, 3, bias=True) for width in widths[::-1])
        self.up = nn.ModuleList(TimedBlock(2 * wide, narrow, embedding) for narrow, wide in pairs[::-1])
        self.last = nn.Sequential(nn.GroupNorm(32, widths[0]), nn.SiLU(), _conv(widths[0], 3, 3, bias=True))

    def forward(self, x: Tensor) -> Tensor:
        time, x, skips = F.silu(self.time.expand(len(x), -1)), self.first(x), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x, time))
            x = shrink(skips[-1])
        x = self.middle(x, time)
        for block, grow in zip(self.up, self.grow, strict=True):
            x = block(torch.cat([grow(F.interpolate(x, scale_factor=2.0)), skips.pop()], 1), time)
        return self.last(x)


_NETWORKS = {  # each with its batch, and the side of its images
    "resnet": (resnet50, 128, 224),
    "convnext": (convnext_tiny, 128, 224),
    "densenet": (densenet121, 64, 224),
    "unet": (UNet, 32, 128),
}


def make(name: str, tiny: bool, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """A network and its images, both rounded to bfloat16 whatever the `dtype`."""
    build, batch, side = _NETWORKS[name.removesuffix("_last")]
    order = torch.channels_last if name.endswith("_last") else torch.contiguous_format
    model, images = build(tiny), torch.randn((2, 3, 16, 16) if tiny else (batch, 3, side, side))
    return model.bfloat16().to(dtype, memory_format=order), images.bfloat16().to(dtype, memory_format=order)
