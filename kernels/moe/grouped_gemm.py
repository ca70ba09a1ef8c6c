"""A product in which each tile of rows has weights of its own, written by hand on the engines of the dot plans.

Which tiles exist, and whose they are, is read on the device. Hopper uses TMA and `wgmma`, and other targets `mma_tile`.
Hopper can also gather the rows while it multiplies them.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.kernels import mma
from flydsl.kernels._epilogue import IN_KERNELS
from flydsl.kernels.common import Check, Live, load, shape_of, store, strides_of

WIDTH = 8  # 16-bit elements in a vector
WARPGROUP = 128


def _epilogue(out: Any, gate: str | None, width: int) -> mma.Epilogue:
    _, rows, columns = shape_of(out)

    def compute(at: mma.Spot, *sums: Any) -> list[Any]:
        return [(sums[0] if gate is None else IN_KERNELS[gate](sums[0]) * sums[1]).to(out.dtype)]

    def write(at: mma.Spot, value: Any) -> None:
        store(out.iter + fx.Int64(at.batch) * (rows * columns), at.row * columns + at.col * width, value, at.live)

    return mma.Epilogue(width, compute, [write])


class _Indices:
    """Reads the indices and keeps them in range. `report` asserts that they were."""

    def __init__(self) -> None:
        self._owners, self._used, self._tokens = Check(), Check(), Check()

    def owner(self, owners: Any, tile: Any, experts: int) -> Any:
        return self._owners.at_most(fx.Uint32(load(owners.iter, tile, Live(), cache="readonly")), experts - 1)

    def used(self, used: Any, out: Any) -> Any:
        return self._used.at_most(fx.Uint32(used[0]), shape_of(out)[0])

    def tokens(self, tokens: Any, first: Any, live: Live, rows: int) -> Any:
        return self._tokens.at_most(load(tokens.iter, first, live), rows - 1)

    def report(self) -> None:
        self._used.report("used counts more tiles than x has")
        self._owners.report("owners names an expert without weights")
        self._tokens.report("tokens names a row that x lacks")


@flyc.kernel
def grouped_gemm_kernel(
    x: fx.Tensor, weights: Any, owners: fx.Tensor, used: fx.Tensor, out: fx.Tensor, tiling: Any, gate: Any
) -> None:
    tile, indices = tiling.place(fx.block_idx.x).batch, _Indices()
    if tile >= indices.used(used, out):
        return
    owner = fx.Int64(indices.owner(owners, tile, shape_of(weights[0])[0]))
    if fx.current_target().vendor == "amd":  # a buffer descriptor has to be the same in a whole wave
        owner = fx.Int64(fx.rocdl.readfirstlane(fx.Int32, fx.Int32(owner)))

    def operand(tensor: Any, index: Any) -> mma.Operand:
        first, down, _ = strides_of(tensor)
        return mma.Operand.of(mma.Strided(tensor.iter + index * first, (down, 1)), WIDTH)

    mma.mma_tile(
        tiling,
        operand(x, fx.Int64(tile)),
        [operand(each, owner) for each in weights],
        _epilogue(out, gate, mma.sum_width()),
        operation=mma.half_operation(x.dtype),
        warps=(2, 2),
    )
    indices.report()


@dataclass(frozen=True)
class _UsedTiles(mma.TileOrder):
    """Stops after `used` layers. Columns run fastest, so that blocks share an expert's weights in the cache."""

    used: Any = None

    @property
    def count(self) -> Any:
        return fx.Int32((self.used * self.across + (self.blocks - 1) - fx.Uint32(fx.block_idx.x)) // self.blocks)


@dataclass(frozen=True)
class _GroupedTiling(mma.HopperTiling):
    experts: int = 1
    used: Any = None

    @property
    def order(self) -> mma.TileOrder:
        return _UsedTiles(**vars(super().order), used=self.used)


@flyc.kernel
def grouped_wgmma_kernel(
    x: Any,
    tokens: Any,
    weights: Any,
    outlet: Any,
    owners: fx.Tensor,
    used: fx.Tensor,
    out: fx.Tensor,
    tiling: Any,
    gate: Any,
) -> None:
    """`x` is a TMA atom or, with `tokens`, the tensor whose rows those pick."""
    shared, indices = fx.SharedAllocator(static=False), _Indices()
    tiling = dataclasses.replace(tiling, used=fx.nvvm.warp_uniform(indices.used(used, out)))
    _, rows, columns, _ = tiling.shape
    epilogue = mma.FragmentEpilogue(
        shared,
        _epilogue(out, gate, 2),
        [mma.Matrices(outlet, lambda tile, split: (tile,))],
        shape=(rows, columns),
        bn=tiling.tile[1],
        warps=4 * tiling.consumers,
        is_ragged=(False, columns % tiling.tile[1] != 0),
    )
    rights = [
        mma.Matrices(each, lambda tile, split: (indices.owner(owners, tile, tiling.experts),)) for each in weights
    ]
    if tokens is None:
        mma.HopperProduct(shared, tiling, mma.Matrices(x, lambda tile, split: (tile,)), rights).run(epilogue)
    else:

        def pick(tile: Any, row: Any, live: Live) -> Any:
            return indices.tokens(tokens, tile * rows + row, live, shape_of(x)[0])

        mma.GatheringProduct(shared, tiling, mma.GatheredRows(x.iter, strides_of(x)[0], pick), rights).run(epilogue)
    indices.report()


def _hopper_tiling(shape: tuple[int, int, int, int], parts: int, experts: int, units: int) -> _GroupedTiling:
    """Two warpgroups share a tile of 128 rows, or take turns at tiles of 64."""
    tiles, rows, n, _ = shape
    bn, groups = min(256 // parts, -(-n // 64) * 64), rows // 64
    blocks = min(units, tiles * -(-n // bn))
    return _GroupedTiling(shape, (rows, bn, 64), 4, blocks, groups=groups, turns=2 // groups, experts=experts)


@flyc.jit
def launch(
    x: fx.Tensor,
    tokens: Any,
    weights: fx.Tensor,
    owners: fx.Tensor,
    used: fx.Tensor,
    gate: Any,
    out: fx.Tensor,
    stream: fx.Stream,
) -> None:
    """`x` is (tiles, rows, K) and `out` is (tiles, rows, N). A `gate` takes the first N of 2 N rows of weights.

    On Hopper, `x` may be (tokens, K), with the (tiles, rows) numbers of its rows in `tokens`.
    """
    target, (tiles, rows, n), (experts, _, k) = fx.current_target(), shape_of(out), shape_of(weights)
    strides = strides_of(weights)
    layout = fx.make_layout((experts, n, k), strides)
    parts = [fx.make_view(weights.iter + part * n * strides[1], layout) for part in range(1 if gate is None else 2)]
    if target.matrix != "wgmma":
        tiling = mma.Tiling((tiles, rows, n, k), mma.register_tile(rows, len(parts)))
        grouped_gemm_kernel(x, parts, owners, used, out, tiling, gate).launch(
            grid=tiling.places, block=4 * target.wave, stream=stream
        )
        return

    hopper = _hopper_tiling((tiles, rows, n, k), len(parts), experts, target.units)
    _, bn, bk = hopper.tile
    left = mma.tma_atom(x, (rows, bk)) if tokens is None else x
    rights, outlet = [mma.tma_atom(part, (bn, bk)) for part in parts], mma.outlet_atom(out, bn)
    grouped_wgmma_kernel(left, tokens, rights, outlet, owners, used, out, hopper, gate).launch(
        grid=hopper.blocks, block=3 * WARPGROUP, stream=stream, value_attrs={"min_blocks_per_unit": 1}
    )
