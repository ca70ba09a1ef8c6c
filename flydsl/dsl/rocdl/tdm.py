"""gfx1250's tensor data mover: asynchronous copies of whole tiles between global and shared memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from flydsl.dsl import arithmetic, gpu, trace
from flydsl.dsl.copies.atom import CopyAtom, CopyOp, as_atom, make_copy_atom
from flydsl.dsl.elements import stored_bits
from flydsl.dsl.layout import leaves, tuples
from flydsl.dsl.layout.types import Layout
from flydsl.dsl.numeric import Int32, Int64, Uint32
from flydsl.dsl.pointer import AddressSpace, Pointer, as_offset, ptrtoint
from flydsl.dsl.tensor import Tensor, as_tensor
from flydsl.dsl.vector import Vector
from flydsl.errors import ArgumentError, TargetError
from flydsl.isa.amd_tensor_copy import AXES, FIELDS, GROUP_WORDS
from flydsl.isa.table import GFX1250

_LONGEST_TILE = 2**16 - 1
_TENSOR_DESCRIPTOR = 2  # the value of the field "type"


def _packed(fields: Mapping[str, Any], groups: int) -> list[Any]:
    words = [[Uint32(0)] * count for count in GROUP_WORDS[:groups]]
    for name, value in fields.items():
        group, start, width = FIELDS[name]
        bits = (Int64(value) & Int64((1 << width) - 1)) << (start % 32)
        for step, word in enumerate(range(start // 32, (start + width + 31) // 32)):
            words[group][word] |= (bits >> (32 * step)).to(Uint32)
    return [Vector.from_elements(group).ir_value() for group in words]


def _wave_number() -> Any:
    (x, y, z), (width, height, _) = gpu.thread_idx, gpu.block_dim
    wave = leaves.div((z * height + y) * width + x, trace.current_target().wave)
    return Int32.wrap(trace.instruction("readfirstlane", Int32(wave).ir_value())[0])


@dataclass(frozen=True)
class TDM(CopyOp):
    """Copies a tile of `rank` modes, of which the last is contiguous. `num_warps` waves share its first mode.

    In shared memory the tile is row-major; a load may skip `pad_amount` elements after every `pad_interval`.
    The fields `extent_i` say how much of each mode exists, counting from the tile's start: beyond that a load gives
    zeros and a store is dropped. `stride_i` replaces a stride of the global tile, and `imm_offset` moves it by bytes.
    `workgroup_mask` has a bit for each block of the cluster that makes the same load, so that one read serves them all;
    with `early_timeout` the hardware does not wait long for the others.
    """

    rank: int
    num_warps: int = 1
    pad_interval: int = 0
    pad_amount: int = 0
    cache_modifier: int = 0
    atomic_barrier: bool = False
    early_timeout: bool = False

    bit_size = 64  # the widest element
    fields: ClassVar[Mapping[str, Any]] = {
        **{f"extent_{mode}": None for mode in range(AXES)},
        **{f"stride_{mode}": None for mode in range(AXES - 1)},
        "imm_offset": Int64(0),  # typed, so that a run-time loop can carry it
        "workgroup_mask": Int32(0),
    }

    def __post_init__(self) -> None:
        if self.atomic_barrier:
            raise ArgumentError("atomic_barrier: a TDM copy cannot signal a barrier in LDS; wait with tensor_wait")
        ranges = {"rank": (1, AXES), "num_warps": (1, 32), "cache_modifier": (0, 31)}
        for name, (low, high) in (ranges | dict.fromkeys(("pad_interval", "pad_amount"), (0, 1024))).items():
            if not isinstance(getattr(self, name), int) or not low <= getattr(self, name) <= high:
                raise ArgumentError(f"{name}: {getattr(self, name)!r} is not a static integer from {low} to {high}")

    def _padding(self, size: int, loading: bool) -> dict[str, int]:
        if not self.pad_amount:
            return {}
        if not loading:
            raise ArgumentError(f"pad_amount: it is {self.pad_amount}, but the hardware pads only loads")
        interval, amount = self.pad_interval * size, self.pad_amount * size
        if interval not in [8 << power for power in range(8)] or amount % 4 or amount > 512:
            raise ArgumentError(
                f"pad_interval, pad_amount: they are {interval} and {amount} bytes, "
                "but must be a power of two from 8 to 1024 and a multiple of 4 up to 512"
            )
        return {"padded": 1, "pad_interval": interval.bit_length() - 4, "pad_amount": amount // 4 - 1}

    def _padded(self, number: Any) -> Any:
        return number + number // self.pad_interval * self.pad_amount if self.pad_amount else number

    def _tile(self, far: Tensor, near: Tensor) -> list[int]:
        """The extents, once both sides are known to be laid out as the hardware takes them."""
        layout = far.layout
        if not (
            isinstance(layout, Layout) and layout.depth <= 1 and layout.rank == self.rank and layout.is_static_shape
        ):
            raise ArgumentError(f"{self} needs a global tile of {self.rank} flat modes with static extents, not {far}")
        tile, shared = list(tuples.modes(layout.extents)), near.layout
        if tile[-1] > 1:
            leaves.require(layout.leaves()[-1][1] == 1, f"the last mode of {far} must have stride 1")
        if not all(0 < extent <= _LONGEST_TILE for extent in tile):
            raise ArgumentError(f"the extents of {far} must be from 1 to {_LONGEST_TILE}")
        expected = self._padded(np.arange(math.prod(tile)).reshape(tile))
        if isinstance(shared, Layout) and shared.is_static and [tuples.product(m.extents) for m in shared] == tile:
            steps = [[mode.offset_of(index) for index in range(n)] for mode, n in zip(shared, tile, strict=True)]
            if np.array_equal(sum(np.ix_(*steps)), expected):
                return tile
        raise ArgumentError(
            f"{self} needs a row-major shared tile of {leaves.show(tuple(tile))}, so padded, not {near}"
        )

    def copy(self, atom: CopyAtom, src: Tensor, dst: Tensor, pred: Any) -> None:
        target = trace.current_target()
        if target.isa not in GFX1250:
            raise TargetError(f"{target} has no TDM atom; it needs gfx1250")
        loading = dst.address_space is AddressSpace.Shared
        far, near = (src, dst) if loading else (dst, src)
        is_plain = type(far.iter) is Pointer and far.address_space is AddressSpace.Global
        if not is_plain or near.address_space is not AddressSpace.Shared:
            raise ArgumentError(f"{self} copies between plain global and shared memory, not from {src} to {dst}")
        # Shared memory may be viewed as any integers; the global tile says how wide an element is.
        is_bits = not (near.dtype.is_float or far.dtype.is_float)
        if not (src.dtype is dst.dtype or is_bits) or stored_bits(far.dtype) not in (8, 16, 32, 64):
            raise ArgumentError(f"{self} needs one type of 8 to 64 bits on both sides, not {src.dtype} and {dst.dtype}")
        size = stored_bits(far.dtype) // 8
        fields = self._padding(size, loading) | self._place(atom, far, near, size)
        fields["count"] = 1 if pred is None else arithmetic.truth(pred[0] if isinstance(pred, Tensor) else pred)
        if loading:
            fields |= {"workgroup_mask": atom.state["workgroup_mask"], "early_timeout": int(self.early_timeout)}
        name = ("tensor_load_to_lds" if loading else "tensor_store_from_lds") + ("_d2" if self.rank <= 2 else "")
        groups = _packed(fields | {"type": _TENSOR_DESCRIPTOR}, 2 if self.rank <= 2 else 4)
        trace.instruction(name, *groups, Int32(self.cache_modifier).ir_value())

    def _place(self, atom: CopyAtom, far: Tensor, near: Tensor, size: int) -> dict[str, Any]:
        """The fields that say what this wave's share of the tile is."""
        tile = self._tile(far, near)

        def state(name: str, default: Any) -> Any:
            return Int64(default if atom.state.get(name) is None else as_offset(atom.state[name]))

        extents = [state(f"extent_{mode}", extent) for mode, extent in enumerate(tile)]
        strides = [state(f"stride_{mode}", far.stride[mode]) for mode in range(self.rank - 1)] + [1]
        for stride in strides[:-1]:
            leaves.require(stride >= 0, f"the strides of {far} must not be negative")
        tile[0], surplus = divmod(tile[0], self.num_warps)
        if surplus or (self.num_warps > 1 and self.pad_amount and math.prod(tile) % self.pad_interval):
            raise ArgumentError(f"num_warps: {self.num_warps} waves cannot share {near} in whole rows and intervals")
        wave = leaves.mod(_wave_number(), self.num_warps) if self.num_warps > 1 else 0
        extents[0] -= wave * tile[0]
        start = state("imm_offset", 0) + Int64(wave * tile[0]) * strides[0] * size
        fields = {
            "global_address": ptrtoint(far.iter) + start,
            "shared_address": ptrtoint(near.iter) + wave * self._padded(math.prod(tile)) * size,
            "log2_bytes": size.bit_length() - 1,
        }
        for axis, (length, extent, stride) in enumerate(zip(tile[::-1], extents[::-1], strides[::-1], strict=True)):
            fields[f"tile_{axis}"] = length
            fields[f"extent_{axis}"] = arithmetic.binary("min", arithmetic.binary("max", extent, 0), length)
            if axis:
                fields[f"stride_{axis}"] = stride
        return fields


def make_tdm_atom(
    tensor: Any,
    tensor_extents: Sequence[Any] | None = None,
    strides: Sequence[Any] | None = None,
    *,
    num_warps: int = 1,
    pad_interval: int = 0,
    pad_amount: int = 0,
    cache_modifier: int = 0,
    atomic_barrier: bool = False,
    early_timeout: bool = False,
) -> CopyAtom:
    """A `TDM` atom for global tiles like `tensor`. An extent or a stride of None is the tile's own."""
    tile = as_tensor(tensor, "tensor")
    rank = tile.layout.rank
    state: dict[str, Any] = {}
    for field, argument, entries in ("extent", "tensor_extents", tensor_extents), ("stride", "strides", strides):
        if entries is not None and len(entries) != rank:
            raise ArgumentError(f"{argument}: it has {len(entries)} entries, but {tile} has {rank} modes")
        state |= {f"{field}_{mode}": entry for mode, entry in enumerate(entries or ())}
    last = state.pop(f"stride_{rank - 1}", None)
    leaves.require(last is None or last == 1, f"strides: the last is {last}, but must be 1")
    operation = TDM(rank, num_warps, pad_interval, pad_amount, cache_modifier, atomic_barrier, early_timeout)
    return make_copy_atom(operation, tile.dtype).set_value(state)


def advance_tdm_atom(atom: Any, byte_offset: Any) -> CopyAtom:
    """The atom with its global tile `byte_offset` bytes further on. Its extents stay as they are."""
    current = as_atom(atom, "atom")
    if not isinstance(current.op, TDM):
        raise ArgumentError(f"atom: expected the result of make_tdm_atom, but found {atom!r}")
    return current.set_value("imm_offset", Int64(current.state["imm_offset"]) + Int64(as_offset(byte_offset)))


def tensor_wait(count: int = 0) -> None:
    """Waits until at most the `count` newest TDM copies of this wave are unfinished."""
    trace.current_kernel("tensor_wait")
    if not isinstance(count, int) or not 0 <= count < 64:
        raise ArgumentError(f"count: {count!r} is not a static integer from 0 to 63")
    trace.instruction("s_wait_tensorcnt", trace.constant(int(count), "i16"))
