"""NVIDIA's copies: `ldmatrix` and `stmatrix`, `cp.async` that fills with zeros, and the bulk copies of TMA."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from flydsl.dtypes import as_dtype
from flydsl.isa.meaning import GLOBAL, SHARED, Array, Bulk, Effect, Lanes, vector
from flydsl.isa.nvidia_engine import Data, Engine
from flydsl.isa.nvidia_tensor_map import IM2COL_BITS, MAX_RANK, ROUNDS_TO_TF32, TensorMap
from flydsl.isa.table import HOPPER, NVIDIA, ptx

_BULK = "cp.async.bulk"


def register_list(start: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(start, start + count)) + "}"


def swizzled(addresses: Array, width: Array) -> Array:
    """In rows of `width` bytes, the number of a 16-byte piece is XORed with that of its 128-byte line."""
    return addresses ^ (addresses >> 3 & np.maximum(width, 16) - 16)


# Lanes 8i to 8i + 7 give the rows of matrix i, of 8 x 8 halves. Lane 4r + c has halves 2c and 2c + 1 of row r.


def _load_matrices(count: int, transposed: bool, engine: Engine, address: Any) -> Data:
    givers = engine.groups(32)[:, : 8 * count].ravel()
    rows = engine.read_shared(givers, engine.values(address, givers), np.int16)

    def to_lanes(halves: Array) -> Array:
        matrices = halves.reshape(-1, count, 8, 8)
        pairs = (matrices.swapaxes(2, 3) if transposed else matrices).reshape(-1, count, 32, 2)
        return pairs.swapaxes(1, 2).reshape(-1, 2 * count)

    return rows.moved(to_lanes)


def _store_matrices(count: int, transposed: bool, engine: Engine, address: Any, *registers: Any) -> None:
    def to_rows(halves: Array) -> Array:
        matrices = halves.reshape(-1, 32, count, 2).swapaxes(1, 2).reshape(-1, count, 8, 8)
        return (matrices.swapaxes(2, 3) if transposed else matrices).reshape(-1, 8)

    givers = engine.groups(32)[:, : 8 * count].ravel()
    engine.write_shared(givers, engine.values(address, givers), engine.registers(registers, np.int16).moved(to_rows))


for _count in 1, 2, 4:
    for _transposed in False, True:
        _form = f"x{_count}{'.trans' * _transposed}"
        ptx(
            f"ldmatrix.{_form}",
            NVIDIA,
            f"ldmatrix.sync.aligned.m8n8.{_form}.shared.b16 {register_list(0, _count)}, [${_count}];",
            ("i32",) * _count,
            Bulk(partial(_load_matrices, _count, _transposed)),
        )
        ptx(
            f"stmatrix.{_form}",
            HOPPER,
            f"stmatrix.sync.aligned.m8n8.{_form}.shared.b16 [$0], {register_list(1, _count)};",
            (),
            Bulk(partial(_store_matrices, _count, _transposed)),
        )


def _copy_and_fill(size: int, lanes: Lanes, destination: Array, source: Array, present: Array) -> None:
    lanes.fault((present < 0) | (present > size), f"src_bytes must be from 0 to {size}")
    data = lanes.load(GLOBAL, source, np.int8, size, where=present == size)
    if np.any(lanes.mask & (present > 0) & (present < size)):
        ragged = [
            lanes.load(GLOBAL, source + at, np.int8, where=(at < present) & (present < size), align=1 if at else size)
            for at in range(size)
        ]
        data = data | vector(*ragged)
    lanes.store(SHARED, destination, data, asynchronous="cp.async")


# The third operand is how many of the bytes come from the source; the rest are zeros.
for _size, _cache in (4, "ca"), (8, "ca"), (16, "cg"):
    _text = f"cp.async.{_cache}.shared.global [$0], [$1], {_size}, $2;"
    ptx(f"cp_async_fill.{_size}", NVIDIA, _text, (), Effect(partial(_copy_and_fill, _size)))


def _issues(engine: Engine, operands: Sequence[Any]) -> Iterator[tuple[int, ...]]:
    """Each active lane makes a copy of its own."""
    return zip(engine.active.tolist(), *(engine.values(operand).tolist() for operand in operands), strict=True)


def _ranks(mask: int | None) -> list[int | None]:
    return [None] if mask is None else [rank for rank in range(16) if mask >> rank & 1]


def _tensor_map(engine: Engine, lane: int, start: int, descriptor: int, origin: Sequence[int]) -> TensorMap:
    tensor = TensorMap.decode(engine.read_global(lane, np.array([descriptor]), "V128").tobytes())
    if len(origin) != len(tensor.box):
        engine.fail("failed check", lane, f"has {len(origin)} coordinates, but its tensor has {len(tensor.box)} modes")
    if origin[0] * tensor.itemsize % 16:
        engine.fail("misaligned access", lane, f"starts at element {origin[0]} of a row, which is not on 16 bytes")
    engine.align(np.array([lane]), np.array([start]), 128)
    return tensor


def _shared_rows(tensor: TensorMap, start: int, elements: int) -> Array:
    return swizzled(start + np.arange(0, elements * tensor.itemsize, 16), tensor.swizzle)


def _box(engine: Engine, lane: int, start: int, descriptor: int, origin: Sequence[int]) -> tuple[Any, ...]:
    """The map; each element's global address and whether it is inside the tensor; each row's shared address."""
    tensor = _tensor_map(engine, lane, start, descriptor, origin)
    addresses, inside = np.array([tensor.address]), np.array([True])
    for first, size, extent, stride in zip(origin, tensor.box, tensor.extents, tensor.strides, strict=True):
        index = np.arange(first, first + size)[:, None]
        addresses, inside = (addresses + index * stride).ravel(), (inside & (index >= 0) & (index < extent)).ravel()
    return tensor, addresses, inside, _shared_rows(tensor, start, len(addresses))


def _filled(engine: Engine, lane: int, tensor: TensorMap, addresses: Array, inside: Array) -> Array:
    dtype = as_dtype(tensor.nan_name).numpy if tensor.nan_name else f"u{tensor.itemsize}"
    values = np.full(len(addresses), np.nan if tensor.nan_name else 0, dtype)
    values[inside] = engine.read_global(lane, addresses[inside], dtype)
    if tensor.nan_type == ROUNDS_TO_TF32:
        rounded = (values + 0xFFF + (values >> 13 & 1)) >> 13 << 13
        return np.where(np.isfinite(values.view(np.float32)), rounded, values)
    return values


def _load_tensor(multicast: bool, engine: Engine, *operands: Any) -> None:
    for lane, start, descriptor, mbarrier, *rest in _issues(engine, operands):
        tensor, addresses, inside, rows = _box(engine, lane, start, descriptor, rest[multicast:])
        values = _filled(engine, lane, tensor, addresses, inside)
        for rank in _ranks(rest[0] if multicast else None):
            engine.deliver(lane, rank, rows, values, mbarrier)


def _load_im2col(rank: int, engine: Engine, *operands: Any) -> None:
    """Positions count on from the first, along the fastest spatial axis and then over the others and the images."""
    for lane, start, descriptor, mbarrier, *rest in _issues(engine, operands):
        (channel, *corner, image), offsets = rest[:rank], [offset & 0xFFFF for offset in rest[rank:]]
        tensor = _tensor_map(engine, lane, start, descriptor, rest[:rank])
        indices, carried = [np.arange(channel, channel + tensor.box[0])], np.arange(tensor.pixels)[:, None]
        for axis, (first, offset) in enumerate(zip(corner, offsets, strict=True)):
            lower, upper, step = tensor.walk[3 * axis : 3 * axis + 3]
            positions = range(lower, tensor.extents[1 + axis] + upper, step)
            if first not in positions or offset >> IM2COL_BITS[rank - 2]:
                engine.fail("out of bounds", lane, f"cannot start at {first} of {positions} with the offset {offset}")
            carried, number = np.divmod(carried + positions.index(first), len(positions))
            indices.append(lower + number * step + offset)
        addresses, inside = np.array(tensor.address), np.array(True)
        for index, extent, stride in zip([*indices, image + carried], tensor.extents, tensor.strides, strict=True):
            addresses, inside = addresses + index * stride, inside & (index >= 0) & (index < extent)
        values = _filled(engine, lane, tensor, addresses.ravel(), inside.ravel())
        engine.deliver(lane, None, _shared_rows(tensor, start, len(values)), values, mbarrier)


def _store_tensor(engine: Engine, *operands: Any) -> None:
    for lane, start, descriptor, *origin in _issues(engine, operands):
        tensor, addresses, inside, rows = _box(engine, lane, start, descriptor, origin)
        if min(origin) < 0:
            engine.fail("out of bounds", lane, f"cannot start at the negative coordinates {tuple(origin[::-1])}")
        data = engine.read_shared(lane, rows, f"u{tensor.itemsize}", _BULK)
        engine.write_global(lane, addresses[inside], data.moved(partial(np.extract, inside)))


def _rows(engine: Engine, lane: int, address: int, size: int) -> Array:
    if size <= 0 or size % 16:
        engine.fail("misaligned access", lane, f"moves a positive multiple of 16 bytes, not {size}")
    engine.align(np.array([lane]), np.array([address]), 16)
    return np.arange(0, size, 16)


def _load_bytes(engine: Engine, *operands: Any) -> None:
    for lane, start, source, size, mbarrier, *mask in _issues(engine, operands):
        rows = _rows(engine, lane, source, size)
        values = engine.read_global(lane, source + rows, "V16")
        for rank in _ranks(mask[0] if mask else None):
            engine.deliver(lane, rank, start + rows, values, mbarrier)


def _store_bytes(engine: Engine, *operands: Any) -> None:
    for lane, destination, start, size in _issues(engine, operands):
        rows = _rows(engine, lane, destination, size)
        data = engine.read_shared(lane, start + rows, "V16", _BULK)
        engine.write_global(lane, destination + rows, data.moved(np.ravel))


def _add_floats(engine: Engine, *operands: Any) -> None:
    for lane, destination, start, size in _issues(engine, operands):
        data = engine.read_shared(lane, start + _rows(engine, lane, destination, size), np.float32, _BULK)
        addresses, terms = destination + np.arange(0, size, 4), data.moved(np.ravel)
        sums = engine.read_global(lane, addresses, np.float32) + terms.values
        engine.write_global(lane, addresses, terms._replace(values=sums))


_INTO_SHARED, _TO_GLOBAL = "shared::cluster.global.mbarrier::complete_tx::bytes", "global.shared::cta.bulk_group"
_MULTICAST = f"{_INTO_SHARED}.multicast::cluster"

# Operands: the shared address, the descriptor, (the mbarrier, (a mask of ranks,)) the coordinates.
for _rank in range(1, MAX_RANK + 1):
    for _name, _text, _function in (
        ("load", f"{_INTO_SHARED} [$0], [$1, {register_list(3, _rank)}], [$2];", partial(_load_tensor, False)),
        ("multicast", f"{_MULTICAST} [$0], [$1, {register_list(4, _rank)}], [$2], $3;", partial(_load_tensor, True)),
        ("store", f"{_TO_GLOBAL} [$1, {register_list(2, _rank)}], [$0];", _store_tensor),
    ):
        ptx(f"tma_{_name}.{_rank}d", HOPPER, f"{_BULK}.tensor.{_rank}d.{_text}", (), Bulk(_function))

# After the coordinates comes a 16-bit offset for each spatial axis.
for _rank in range(3, MAX_RANK + 1):
    _text = f"[$0], [$1, {register_list(3, _rank)}], [$2], {register_list(3 + _rank, _rank - 2)};"
    _form = f"{_BULK}.tensor.{_rank}d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
    ptx(f"tma_im2col.{_rank}d", HOPPER, f"{_form} {_text}", (), Bulk(partial(_load_im2col, _rank)))

ptx("bulk_load", HOPPER, f"{_BULK}.{_INTO_SHARED} [$0], [$1], $2, [$3];", (), Bulk(_load_bytes))
ptx("bulk_multicast", HOPPER, f"{_BULK}.{_MULTICAST} [$0], [$1], $2, [$3], $4;", (), Bulk(_load_bytes))
ptx("bulk_store", HOPPER, f"{_BULK}.{_TO_GLOBAL} [$0], [$1], $2;", (), Bulk(_store_bytes))
ptx("bulk_add", HOPPER, f"cp.reduce.async.bulk.{_TO_GLOBAL}.add.f32 [$0], [$1], $2;", (), Bulk(_add_floats))
ptx("bulk_commit", HOPPER, f"{_BULK}.commit_group;", (), Effect(lambda lanes: lanes.commit(_BULK)))
ptx(
    "bulk_wait",
    HOPPER,
    f"{_BULK}.wait_group<until> <pending>;",
    (),
    Effect(lambda lanes, until, pending: lanes.wait(_BULK, pending)),
)
ptx("tma_prefetch", HOPPER, "prefetch.tensormap [$0];", (), Effect(lambda lanes, descriptor: None))
