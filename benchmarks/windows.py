"""Convolution and pooling, forward and backward. The form is that of workloads.py.

A name that ends in `_last` keeps its channels as the fastest axis. The others have PyTorch's default layout.
Float32 convolutions use TF32 on both sides, as PyTorch does by default.
"""

from __future__ import annotations

import math

import torch.nn.functional as F

from benchmarks.workloads import BF16, F32, Step, Workload


def _last(fn):
    """`fn` on an image and a filter that are stored with their channels last."""
    return lambda x, w, *rest: fn(x.movedim(-1, 1), w.movedim(-1, 1), *rest)


def conv_norm_relu(x, w, scale, shift):
    return F.batch_norm(F.conv2d(x, w, padding=1), shift, scale.square() + 1, scale, shift).relu()


def norm_relu_conv(x, w, scale, shift):
    return F.conv2d(F.batch_norm(x, None, None, scale, shift, training=True).relu(), w, padding=1)


def conv_group_norm(x, w, scale, shift):
    return F.silu(F.group_norm(F.conv2d(x, w, padding=1), 32, scale, shift))


def depthwise(x, w):
    return F.conv2d(x, w, padding=w.shape[-1] // 2, groups=x.shape[1])


def _conv(x, w, *vectors, dtype=BF16):
    return (x, dtype), (w, dtype, math.prod(w[1:]) ** -0.5), *(((n,), dtype) for n in vectors)


W = Workload
WORKLOADS = [
    W("conv_norm_relu_last", "conv", _last(conv_norm_relu), _conv((256, 28, 28, 128), (128, 3, 3, 128), 128, 128)),
    W(
        "conv_relu",
        "conv",
        lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
        _conv((32, 64, 224, 224), (128, 64, 3, 3), 128),
    ),
    W(
        "conv_unpadded_f32",
        "conv",
        lambda x, w, b: F.mish(F.conv2d(x, w, b)),
        _conv((48, 48, 130, 130), (96, 48, 3, 3), 96, dtype=F32),
    ),
    W(
        "stem_last",
        "conv",
        _last(lambda x, w: F.conv2d(x, w, stride=2, padding=3)),
        _conv((256, 224, 224, 3), (64, 7, 7, 3)),
    ),
    W(
        "strided_last",
        "conv",
        _last(lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
        _conv((256, 28, 28, 256), (256, 3, 3, 256)),
    ),
    W("pointwise", "conv", F.conv2d, _conv((24, 96, 512, 512), (160, 96, 1, 1))),
    W(
        "grouped_last",
        "conv",
        _last(lambda x, w: F.conv2d(x, w, padding=1, groups=32)),
        _conv((256, 28, 28, 256), (256, 3, 3, 8)),
    ),
    W("dilated_1d", "conv", lambda x, w: F.conv1d(x, w, padding=6, dilation=3), _conv((32, 128, 48000), (128, 128, 5))),
    W("conv_3d", "conv", lambda x, w: F.conv3d(x, w, padding=1), _conv((4, 32, 64, 96, 96), (64, 32, 3, 3, 3))),
    W("norm_relu_conv", "conv", norm_relu_conv, _conv((32, 160, 112, 112), (32, 160, 3, 3), 160, 160)),
    W("conv_group_norm", "conv", conv_group_norm, _conv((16, 320, 64, 64), (320, 320, 3, 3), 320, 320)),
    W(
        "upsample_2d",
        "transposed",
        lambda x, w, b: F.conv_transpose2d(x, w, b, stride=2, padding=1).tanh(),
        _conv((64, 96, 96, 96), (96, 48, 4, 4), 48),
    ),
    W(
        "upsample_3d",
        "transposed",
        lambda x, w: F.conv_transpose3d(x, w, stride=2, padding=1, output_padding=1),
        _conv((8, 48, 24, 40, 40), (48, 40, 3, 3, 3)),
    ),
    W(
        "upsample_grouped_f32",
        "transposed",
        lambda x, w: F.conv_transpose2d(x, w, stride=(3, 2), padding=1, groups=4),
        _conv((16, 64, 100, 150), (64, 24, 5, 3), dtype=F32),
    ),
    W("transposed_unit_stride", "transposed", F.conv_transpose2d, _conv((12, 80, 300, 300), (80, 56, 3, 3))),
    W("depthwise_3_last", "depthwise", _last(depthwise), _conv((256, 56, 56, 144), (144, 3, 3, 1))),
    W("depthwise_7_last", "depthwise", _last(depthwise), _conv((256, 28, 28, 192), (192, 7, 7, 1))),
    W("depthwise_5", "depthwise", depthwise, _conv((64, 96, 150, 150), (96, 1, 5, 5))),
    W("max_pool_last", "pool", lambda x: F.max_pool2d(x.movedim(-1, 1), 3, 2, 1), (((256, 112, 112, 64), BF16),)),
    W("max_pool_dense", "pool", lambda x: F.max_pool2d(x, 5, 1, 2), (((32, 64, 200, 200), F32),)),
    W("moving_average", "pool", lambda x: F.avg_pool1d(x, 9, 1, 4), (((48, 96, 30000), F32),)),
    W("avg_pool_3d", "pool", lambda x: F.avg_pool3d(x, 3, 2, 1), (((8, 24, 96, 96, 160), BF16),)),
    Step(
        "conv_step_last",
        "step",
        _last(lambda x, w: F.conv2d(x, w, padding=1)),
        _conv((256, 28, 28, 128), (128, 3, 3, 128)),
    ),
    Step(
        "strided_step_last",
        "step",
        _last(lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
        _conv((256, 56, 56, 128), (128, 3, 3, 128)),
    ),
    Step("depthwise_step_last", "step", _last(depthwise), _conv((256, 28, 28, 192), (192, 7, 7, 1))),
    Step(
        "max_pool_step_last", "step", lambda x: F.max_pool2d(x.movedim(-1, 1), 3, 2, 1), (((256, 112, 112, 64), BF16),)
    ),
]
