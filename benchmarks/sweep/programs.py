"""Draws a program from a seed: a tensor of realistic size, and a short chain of layers over it."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.sweep.layers import LAYERS, Draw, Layer
from benchmarks.workloads import BF16, F32, Step, Workload

ELEMENTS = (20, 26.5)  # the input's, as powers of two
MAX_ELEMENTS = 1 << 27
MAX_FLOPS = {BF16: 3e11, F32: 4e10}


def _shape(draw: Draw) -> tuple[int, ...]:
    """A matrix, a batch of sequences, or a batch of images or volumes. One extent follows from the size."""
    size = 2 ** draw.rng.uniform(*ELEMENTS)
    kind = draw.pick("matrix", "matrix", "sequence", "sequence", "image", "image", "image", "volume", "skewed")
    if kind == "matrix":
        rest: tuple[int, ...] = (draw.extent(64, 32768),)
    elif kind == "skewed":
        rest = (draw.extent(2, 64) if draw.chance(0.5) else draw.extent(1 << 16, 1 << 22),)
    elif kind == "sequence":
        rest = (draw.extent(16, 4096), draw.extent(32, 4096))
    else:
        side = draw.extent(7, 256) if kind == "image" else draw.extent(8, 64)
        sides = [side if draw.chance(0.8) else draw.extent(7, 128) for _ in range(2 if kind == "image" else 3)]
        rest = (3 if draw.chance(0.1) else draw.extent(8, 512 if kind == "image" else 64), *sides)
    count = max(size / math.prod(rest), 1)
    return (draw.extent(count, count), *rest)


def _chain(layers: Sequence[tuple[Layer, slice]], channels_last: bool) -> Callable[..., Tensor]:
    def program(x: Tensor, *parameters: Tensor) -> Tensor:
        x = x.movedim(-1, 1) if channels_last else x
        for layer, mine in layers:
            x = layer(x, *parameters[mine])
        return x

    return program


def _attempt(rng: random.Random) -> Workload | None:
    draw = Draw(rng, rng.choice([BF16, F32]))
    shape, trains = _shape(draw), draw.chance(0.3)
    if math.prod(shape) > MAX_ELEMENTS:
        return None
    channels_last = len(shape) > 3 and draw.chance(0.4)
    stored = (shape[0], *shape[2:], shape[1]) if channels_last else shape
    x = torch.empty(shape, dtype=draw.dtype, device="meta")
    layers, names = [], []
    with FlopCounterMode(display=False) as counter:
        for _ in range(draw.pick(1, 1, 2, 2, 3, 3, 4, 5)):
            fitting = [each for each in LAYERS if x.ndim in each.ranks]
            if not fitting or x.numel() < 1 << 12:
                break
            (entry,), first = rng.choices(fitting, [each.weight for each in fitting]), len(draw.inputs)
            name, layer = entry.make(draw, x)
            try:
                x = layer(x, *(torch.empty(s, dtype=dtype, device="meta") for s, dtype, _ in draw.inputs[first:]))
            except (AssertionError, RuntimeError, ValueError):  # such as a window that is larger than its image
                return None
            if not 0 < x.numel() <= MAX_ELEMENTS:
                return None
            layers.append((layer, slice(first, len(draw.inputs))))
            names.append(name)
    flops = counter.get_total_flops() * (3 if trains else 1)
    if flops > MAX_FLOPS[draw.dtype] or any(math.prod(s) > MAX_ELEMENTS for s, _, _ in draw.inputs):
        return None
    order = ", channels last" * channels_last + ", with gradients" * trains
    text = f"{str(draw.dtype).removeprefix('torch.')}{list(shape)}{order}: {' > '.join(names)}"
    kind: Any = Step if trains else Workload
    return kind(text, "sweep", _chain(layers, channels_last), ((stored, draw.dtype), *draw.inputs), flops)


def program(seed: int) -> Workload:
    """Its name describes it."""
    rng = random.Random(seed)
    while not (found := _attempt(rng)):
        pass
    return found


def seeds(text: str) -> range:
    """`7`, or `0:300`."""
    first, _, stop = text.partition(":")
    return range(int(first), int(stop or int(first) + 1))
