"""Dense convolutions with random options, and their values and gradients from PyTorch in float64."""

import numpy as np
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from tests.support.graphs import BF16, normal


def image(*shape, dtype=BF16, last=False, seed=0):
    x = normal(*shape, dtype=dtype, seed=seed)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1) if last else x


def exact(x, weight, transposed, precision=None, **options):
    """The result, a cotangent in x's dtype, and both gradients."""
    operands = [torch.from_numpy(each.astype(np.float64)).requires_grad_() for each in (x, weight)]
    y = getattr(F, f"conv{'_transpose' * transposed}{x.ndim - 2}d")(*operands, **options)
    cotangent = normal(*y.shape, dtype=BF16, seed=2).astype(x.dtype)
    gradients = torch.autograd.grad(y, operands, torch.from_numpy(cotangent.astype(np.float64)))
    return y.detach().numpy(), cotangent, *(gradient.numpy() for gradient in gradients)


def with_gradients(transposed, **options):
    def function(x, weight, cotangent):
        y, pull_back = fg.vjp(lambda x, w: (fg.conv_transpose if transposed else fg.conv)(x, w, **options), x, weight)
        return y, *pull_back(cotangent)

    return function


def random_case(seed):
    """x, the weight, whether it is transposed, and the keywords. Float32 elements are also exact in TF32."""
    generator = np.random.default_rng(seed)

    def pick(*choices, count=None):
        chosen = generator.choice(choices, count)
        return chosen.item() if count is None else tuple(chosen.tolist())

    rank, groups, transposed = pick(1, 2, 2, 3), pick(1, 1, 1, 2, 3, 8), pick(False, True)
    channels, filters = pick(1, 2, 3, 4, 8, 12, *(16, 24, 33, 64) * (groups < 3), count=2)
    if (filters if transposed else channels) == 1:  # a depthwise one would be no product
        groups, channels, filters = 1, *((channels + 1, 1) if transposed else (1, filters + 1))
    taps = pick(1, 2, 3, 3, *(4, 5, 7) * (rank < 3), count=rank)
    stride, dilation, padding = (
        pick(1, 1, 2, 2, 3, count=rank),
        pick(1, 1, 1, 2, 3, count=rank),
        pick(0, 1, 2, count=rank),
    )
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    beyond = [(t - 1) * d - 2 * p for t, d, p in zip(taps, dilation, padding, strict=True)]
    if transposed:
        options["output_padding"] = tuple(pick(*range(max(pair))) for pair in zip(stride, dilation, strict=True))
    space = [max(-n if transposed else n, 0) + pick(*range(1, 9 - rank)) for n in beyond]
    first = (groups * channels, filters) if transposed else (groups * filters, channels)
    x = image(pick(1, 2, 3), groups * channels, *space, last=pick(False, True), seed=seed)
    weight = image(*first, *taps, last=pick(False, True), seed=seed + 1)
    dtype = pick("bfloat16", "bfloat16", "float16", "float32", "tf32")
    options |= {"precision": "tf32"} if dtype == "tf32" else {}
    dtype = {"bfloat16": BF16, "float16": np.float16}.get(dtype, np.float32)
    return x.astype(dtype), weight.astype(dtype), transposed, options
