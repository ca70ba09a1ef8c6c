"""The table of what `flydsl doctor` runs: a small function for each plan, and the same function in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import flydsl.graph as fg
from flydsl import schedule as plans
from flydsl.dtypes import DType

Shapes = tuple[tuple[int, ...], ...]


class Probe(NamedTuple):
    """`small` suits the simulator and the NumPy reference, and is ragged. `large` is for timing.

    Unless `is_chosen` by the heuristics, the plan is pinned on the function's result.
    """

    plan: type[plans.Plan]
    subject: str
    ours: Callable[..., Any]
    in_torch: Callable[..., Any]  # takes the module `torch` first
    dtype: DType
    small: Shapes
    large: Shapes
    is_chosen: bool = False


def _alike(plan: type[plans.Plan], subject: str, function: Callable[..., Any], *rest: Any, **options: Any) -> Probe:
    """For a function that is spelt the same in both libraries, and takes one of them first."""
    return Probe(plan, subject, lambda *arrays: function(fg, *arrays), function, *rest, **options)


def _row_sums(xp: Any, x: Any) -> Any:
    return xp.sum(x, 1)


def _linear(xp: Any, a: Any, b: Any) -> Any:
    return a @ b.T


def _blur(xp: Any, x: Any) -> Any:
    across = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return across[:-2] + across[1:-1] + across[2:]


def _recurrent(weight: Any, xs: Any) -> Any:
    return fg.loop(lambda h, x: (fg.tanh(h @ weight / 8 + x), None), xs[0], xs)[0]


def _recurrent_in_torch(torch: Any, weight: Any, xs: Any) -> Any:
    h = xs[0]
    for x in xs:
        h = torch.tanh(h @ weight / 8 + x)
    return h


_F32, _BF16 = fg.float32, fg.bfloat16
_ROWS, _SQUARE, _LONG = ((5, 1500),), ((4096, 4096),), ((8, 1 << 22),)

PROBES = (
    _alike(plans.Generic, "row sums", _row_sums, _F32, ((70, 9),), ((1 << 20, 9),)),
    _alike(plans.ElementwiseVector, "tanh", lambda xp, x: xp.tanh(x), _BF16, _ROWS, _SQUARE),
    _alike(plans.ElementwiseRank2, "transpose and add", lambda xp, x: x + x.T, _F32, ((72, 72),), _SQUARE),
    _alike(
        plans.ElementwisePack,
        "two small kernels",
        lambda xp, x, y: (x + 1, y * 2),
        _F32,
        ((100,), (300,)),
        ((1000,), (3000,)),
        is_chosen=True,
    ),
    _alike(plans.LoopNest, "3x3 blur", _blur, _F32, ((37, 70),), _SQUARE),
    _alike(plans.ReductionSingleBlock, "row sums", _row_sums, _F32, _ROWS, _SQUARE),
    _alike(plans.ReductionWarpRows, "row sums", _row_sums, _F32, ((37, 200),), ((65536, 256),)),
    _alike(plans.ReductionTree, "long sums", _row_sums, _F32, ((2, 20000),), _LONG),
    _alike(plans.ReductionAtomic, "long sums", _row_sums, _F32, ((2, 20000),), _LONG),
    _alike(plans.RowPipeline, "softmax", lambda xp, x: xp.softmax(x, -1), _BF16, _ROWS, _SQUARE),
    Probe(
        plans.Scan,
        "cumsum",
        lambda x: fg.cumulative_sum(x, axis=1),
        lambda _, x: x.cumsum(1),
        _F32,
        ((1, 40000),),
        _LONG,
    ),
    _alike(plans.BlockTile, "product", _linear, _F32, ((70, 40), (50, 40)), ((2048, 2048),) * 2),
    _alike(plans.MmaTile, "product", _linear, _BF16, ((200, 136), (136, 136)), _SQUARE * 2),
    _alike(plans.MmaTile, "product of few rows", _linear, _BF16, ((4, 512), (72, 512)), ((16, 4096), (14336, 4096))),
    Probe(
        plans.StateLoop,
        "recurrent layer",
        _recurrent,
        _recurrent_in_torch,
        _BF16,
        ((32, 32), (3, 16, 32)),
        ((64, 64), (64, 4096, 64)),
    ),
    Probe(
        plans.FlashAttention,
        "causal attention",
        lambda q, k, v: fg.flash_attention(q, k, v, causal=True),
        lambda torch, q, k, v: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        _BF16,
        ((1, 1, 150, 64),) * 3,
        ((2, 16, 4096, 128),) * 3,
    ),
)
