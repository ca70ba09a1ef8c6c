"""Integers of widths that NumPy lacks, such as i4 and i128. Their arithmetic goes through Python's integers.

Below eight bits a value is kept sign-extended in an int8, and an i128 as its sixteen bytes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flydsl.backend.simulator.values import Type, Unsupported
from flydsl.isa.meaning import Array, reinterpret


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0


def _remainder(a: int, b: int) -> int:
    return a - _divide(a, b) * b


_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
PREDICATES = ("eq", "ne", *(sign + order for sign in "su" for order in _ORDERS))

_OF_SIGNED: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _divide,
    "remsi": _remainder,
    "floordivsi": lambda a, b: a // b if b else 0,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": lambda a, b: a << (b & 0xFF),
    "shrsi": lambda a, b: a >> (b & 0xFF),
    "maxsi": max,
    "minsi": min,
    "abs": lambda a, *_: abs(a),
    "extsi": int,
    "trunci": int,
    "freeze": int,
    "eq": operator.eq,
    "ne": operator.ne,
    **{f"s{name}": order for name, order in _ORDERS.items()},
}
_OF_UNSIGNED: dict[str, Callable[..., Any]] = {
    "divui": _divide,
    "remui": _remainder,
    "shrui": operator.rshift,
    "maxui": max,
    "minui": min,
    "extui": int,
    "ctpop": int.bit_count,
    **{f"u{name}": order for name, order in _ORDERS.items()},
}


def _wrap(number: int, bits: int, signed: bool) -> int:
    lowest = -(1 << bits - 1) if signed else 0
    return (number - lowest) % (1 << bits) + lowest


def encode(numbers: Sequence[int], type: Type) -> Array:
    wrapped = [_wrap(int(number), type.bits, signed=True) for number in numbers]
    if type.dtype.kind == "V":
        return np.frombuffer(b"".join(number.to_bytes(16, "little", signed=True) for number in wrapped), type.dtype)
    return np.array(wrapped).astype(type.dtype)


def _decode(value: Array, type: Type, signed: bool) -> list[int]:
    items = value.ravel().tolist()
    numbers = [int.from_bytes(item, "little") for item in items] if type.dtype.kind == "V" else items
    return [_wrap(number, type.bits, signed) for number in numbers]


def operation(name: str, operands: Sequence[Type], result: Type) -> Callable[..., Array]:
    """`name` is an operation of `arith`, or one of `PREDICATES`."""
    function = _OF_SIGNED.get(name) or _OF_UNSIGNED.get(name)
    if function is None:
        raise Unsupported(f"{name} on {max(type.odd_bits or 0 for type in (*operands, result))}-bit integers")

    def run(*values: Array) -> Array:
        arrays = np.broadcast_arrays(*values)
        columns = [_decode(array, type, name in _OF_SIGNED) for array, type in zip(arrays, operands, strict=True)]
        return encode(list(map(function, *columns)), result).reshape(arrays[0].shape)

    return run


def packed_bitcast(value: Array, source: Type, result: Type) -> Array:
    """For vectors of elements narrower than a byte, which are packed with the first element lowest."""
    octets = reinterpret(value, np.uint8, source.size)
    bits = np.unpackbits(octets, axis=0, bitorder="little").reshape(source.count or 1, -1, *octets.shape[1:])
    fields = bits[:, : source.bits].reshape(result.count or 1, result.bits, *octets.shape[1:])
    packed: Array = np.packbits(fields, axis=1, bitorder="little").reshape(-1, *octets.shape[1:])
    if 1 < result.bits < 8:
        packed = packed.view(np.int8) << (8 - result.bits) >> (8 - result.bits)
    return reinterpret(packed, result.dtype, result.count)
