"""Matrix products. Each accumulates widely, and rounds once after its bias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.errors import ArgumentError
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import widened
from flydsl.torch.aten.pointwise import convert
from flydsl.torch.aten.table import Lowering, lowers, shape_of

SCALED_BLOCK = 128


def precision_of(out: Any, setting: Any) -> str | None:
    """`setting` is one of PyTorch's switches for TF32, which apply to GPU tensors."""
    wanted = out.dtype == torch.float32 and out.device.type != "cpu" and setting.fp32_precision == "tf32"
    return "tf32" if wanted else None


def product(out: Any, subscripts: str, a: Tensor, b: Tensor) -> Tensor:
    """Not yet rounded to `out`'s dtype."""
    precision = precision_of(out, torch.backends.cuda.matmul) if a.dtype == fg.float32 else None
    return fg.einsum(subscripts, a, b, out_dtype=widened(as_dtype(out.dtype)), precision=precision)


def _plain(subscripts: str) -> Lowering:
    return lambda out, a, b, out_dtype=None: product(out, subscripts, a, b)


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if factor == 1 else x * (factor if x.dtype.is_float else int(factor))


def _added(subscripts: str) -> Callable[..., Tensor]:
    def lowering(
        out: Any, bias: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1
    ) -> Tensor:
        result = _scaled(product(out, subscripts, a, b), alpha)
        return result if beta == 0 else result + _scaled(bias.to(result.dtype), beta)  # 0 ignores a NaN in the bias

    return lowering


@lowers("_grouped_mm")
@lowers("grouped_mm_fallback", namespace="transformers")  # what Hugging Face calls for dtypes other than bfloat16
def grouped_mm(
    out: Any, a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """Past the last group it gives zeros, where PyTorch leaves the memory as it was."""
    if bias is not None:
        raise ArgumentError("PyTorch's grouped product takes no bias")
    if offs is None:
        return product(out, "bmk,bkn->bmn", a, b)
    precision = precision_of(out, torch.backends.cuda.matmul) if a.dtype == fg.float32 else None
    return fg.grouped_matmul(a, b, offs, precision=precision, out_dtype=widened(as_dtype(out.dtype)))


@lowers("grouped_mm_fallback_backward", namespace="transformers")
def grouped_mm_backward(out: Any, a: Tensor, b: Tensor, offs: Tensor, grad: Tensor) -> list[Tensor]:
    return [grouped_mm(out[0], grad, b.mT, offs), grouped_mm(out[1], a.mT, grad, offs)]


def _with_scales(out: Any, a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, bias: Tensor | None) -> Tensor:
    """One scale for all the terms is a factor of the sums. Else there is one for each 128 of them."""
    if {of_a.dtype, of_b.dtype} != {fg.float32}:
        raise ArgumentError("flydsl takes only float32 scales")
    of_a, of_b = (fg.reshape(x, (1, 1)) if x.size == 1 else x for x in (of_a, of_b))
    (m, n), heights = shape_of(out), (of_a.shape[0], of_b.shape[-1])
    if of_a.shape[1:] == of_b.shape[:-1] == (1,) and heights[0] in (m, 1) and heights[1] in (n, 1):
        sums = fg.matmul(a, b, out_dtype=fg.float32) * of_a * of_b
    else:
        rows, columns = (1 if given == each else SCALED_BLOCK for given, each in zip(heights, (m, n), strict=True))
        blocks: dict[str, Any] = {"block1": (rows, SCALED_BLOCK), "block2": (SCALED_BLOCK, columns)}
        sums = fg.scaled_matmul(a, b, of_a, of_b, **blocks, out_dtype=fg.float32)
    return convert(sums if bias is None else sums + bias.to(fg.float32), out.dtype)


@lowers("_scaled_mm")
def scaled_mm(
    out: Any,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    if scale_result is not None:
        raise ArgumentError("what PyTorch does with scale_result depends on the device")
    return _with_scales(out, a, b, scale_a, scale_b, bias)


@lowers("_scaled_mm_v2")
def scaled_mm_by_recipe(out: Any, a: Tensor, b: Tensor, *arguments: Any, **accumulation: Any) -> Tensor:
    of_a, recipe_a, swizzle_a, of_b, recipe_b, swizzle_b, bias, _, *contraction = arguments
    if any((*swizzle_a, *swizzle_b, *contraction[:1])) or [*recipe_a, *recipe_b] not in ([0, 0], [1, 1]):
        raise ArgumentError("flydsl takes only its recipes with a scale for a tensor or for a row")
    return _with_scales(out, a, b, fg.reshape(of_a[0], (-1, 1)), fg.reshape(of_b[0], (1, -1)), bias)


lowers("mm", "_int_mm")(_plain("mk,kn->mn"))
lowers("bmm")(_plain("bmk,bkn->bmn"))
lowers("addmm")(_added("mk,kn->mn"))
lowers("baddbmm")(_added("bmk,bkn->bmn"))
lowers("addbmm")(_added("bmk,bkn->mn"))
lowers("addmv")(_added("mk,k->m"))
lowers("mv")(_plain("mk,k->m"))
lowers("dot", "vdot")(_plain("k,k->"))
