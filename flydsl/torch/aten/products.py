"""Matrix products. Each accumulates widely, and rounds once after its bias."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import flydsl.graph as fg
from flydsl.dtypes import as_dtype
from flydsl.graph import Tensor
from flydsl.graph.ir.rounding import widened
from flydsl.torch.aten.table import Lowering, lowers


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


lowers("mm", "_int_mm")(_plain("mk,kn->mn"))
lowers("bmm")(_plain("bmk,bkn->bmn"))
lowers("addmm")(_added("mk,kn->mn"))
lowers("baddbmm")(_added("bmk,bkn->bmn"))
lowers("addbmm")(_added("bmk,bkn->mn"))
lowers("addmv")(_added("mk,k->m"))
lowers("mv")(_plain("mk,k->m"))
lowers("dot", "vdot")(_plain("k,k->"))
