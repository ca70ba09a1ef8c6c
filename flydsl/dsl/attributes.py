"""The shape of a launch, checked against the target, and the attributes that tell each vendor's compiler about it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from flydsl.abi import Dim3
from flydsl.dsl import trace
from flydsl.dsl.numeric import Boolean, Int32, Numeric, as_numeric
from flydsl.errors import ArgumentError, TargetError
from flydsl.targets import Target

_SIMDS = 4  # in a CDNA compute unit, and in an RDNA workgroup processor
_DIALECTS = {"amd": "rocdl.", "nvidia": "nvvm."}
_AMD_CLUSTER_EXTENT = 15
_NVIDIA_BLOCK = (1024, 1024, 64)
_NVIDIA_GRID = (2**31 - 1, 65535, 65535)


def extents(value: Any, argument: str) -> list[Numeric]:
    """Three Int32s, from an integer or from up to three."""
    if hasattr(value, "unpack"):
        value = value.unpack()
    given = list(value) if isinstance(value, tuple | list) else [value]
    if not 1 <= len(given) <= 3:
        raise ArgumentError(f"{argument}: expected one to three extents, got {value!r}")
    return [count(extent, argument) for extent in (*given, 1, 1)[:3]]


def count(value: Any, argument: str) -> Numeric:
    scalar = as_numeric(value, argument)
    if scalar.is_float or scalar.dtype is Boolean or (scalar.is_static() and not 0 <= scalar.value < 2**31):
        raise ArgumentError(f"{argument}: expected an integer from 0 to 2**31 - 1, got {value!r}")
    if scalar.width > 32:  # a count that wrapped could look legal; -1 is refused at the launch
        scalar = ((scalar >= 0) & (scalar < 2**31)).select(scalar, -1)
    return scalar.to(Int32)


def static(given: list[Numeric]) -> Dim3 | None:
    return (int(given[0]), int(given[1]), int(given[2])) if all(extent.is_static() for extent in given) else None


def check_block(block: Dim3, target: Target) -> None:
    if min(block) < 1:
        raise ArgumentError(f"block: every extent must be at least 1, got {block}")
    if math.prod(block) > target.max_threads:
        raise TargetError(f"block: {block} is {math.prod(block)} threads; {target} allows {target.max_threads}")
    if target.vendor == "nvidia" and block[2] > _NVIDIA_BLOCK[2]:
        raise TargetError(f"block: {block} is deeper than the {_NVIDIA_BLOCK[2]} that {target} allows along z")


def check_grid(grid: list[Numeric], cluster: Dim3, target: Target) -> None:
    most = max(target.max_cluster, target.max_multicast)
    if cluster != (1, 1, 1) and not 1 <= math.prod(cluster) <= most:
        allowed = f"allows {most} blocks in one" if most > 1 else "has no clusters"
        raise TargetError(f"cluster: {cluster} is {math.prod(cluster)} blocks; {target} {allowed}")
    if max(cluster) > _AMD_CLUSTER_EXTENT and target.vendor == "amd":
        raise TargetError(f"cluster: {cluster} has an extent above the {_AMD_CLUSTER_EXTENT} that {target} allows")
    for axis, extent, blocks, limit in zip("xyz", grid, cluster, _NVIDIA_GRID, strict=True):
        if extent.is_static() and extent.value % blocks:
            raise ArgumentError(f"grid: {extent.value} blocks along {axis} are not whole clusters of {blocks}")
        if extent.is_static() and target.vendor == "nvidia" and extent.value > limit:
            raise TargetError(
                f"grid: {extent.value} blocks along {axis} are more than the {limit} that {target} allows"
            )


def _array(numbers: Iterable[int]) -> str:
    return f"array<i32: {', '.join(map(str, numbers))}>"


def _spelling(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if hasattr(value, "__index__"):
        return f"{int(value)} : i32"
    if isinstance(value, tuple | list):
        if name != "passthrough" and all(hasattr(item, "__index__") for item in value):
            return _array(map(int, value))
        return f"[{', '.join(_spelling(name, item) for item in value)}]"
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, trace.ir.Attribute):
        return str(value)
    raise ArgumentError(f"value_attrs: {name} is {value!r}, not a number, a string or a list of those")


def _check_passthrough(entries: Any) -> None:
    def is_entry(entry: Any) -> bool:
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        return all(isinstance(text, str) for text in (entry if is_pair else [entry]))

    if not isinstance(entries, tuple | list) or not all(map(is_entry, entries)):
        raise ArgumentError(f"value_attrs: passthrough is {entries!r}, not a list of names and [name, value] strings")


def quoted(text: str) -> str:
    """An MLIR string literal."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode()) + '"'


def kernel_attributes(
    target: Target, block: Dim3 | None, cluster: Dim3, units: Iterable[str], requested: Mapping[str, Any]
) -> str:
    """The attribute dictionary of the kernel's function. Requests meant for the other vendor are left out."""
    given = {name: value for name, value in requested.items() if value is not None}
    for name in ("min_blocks_per_unit", "max_registers", "rocdl.waves_per_eu"):
        if name in given and not (hasattr(given[name], "__index__") and given[name] >= 0):
            raise ArgumentError(f"value_attrs: {name} must be a whole number, got {given[name]!r}")
        if given.get(name) == 0:
            del given[name]
    if "passthrough" in given and not isinstance(given["passthrough"], trace.ir.Attribute):
        _check_passthrough(given["passthrough"])
    blocks, threads = given.pop("min_blocks_per_unit", None), math.prod(block) if block else target.max_threads
    registers = given.pop("max_registers", None)
    derived: dict[str, Any] = {}
    if target.vendor == "amd":
        added = [["amdgpu-num-vgpr", str(int(registers))]] if registers else []
        added += [["amdgpu-cluster-dims", ",".join(map(str, cluster))]] if cluster != (1, 1, 1) else []
        if added:
            given["passthrough"] = [*given.get("passthrough", ()), *added]
        derived["rocdl.flat_work_group_size"] = f"{threads if block else 1},{threads}"
        derived["rocdl.reqd_work_group_size"] = block
        derived["rocdl.waves_per_eu"] = blocks and math.ceil(blocks * math.ceil(threads / target.wave) / _SIMDS)
    else:
        derived["nvvm.reqntid" if block else "nvvm.maxntid"] = block or (threads, 1, 1)
        derived["nvvm.cluster_dim"] = cluster if cluster != (1, 1, 1) else None
        derived["nvvm.minctasm"] = blocks
        derived["nvvm.maxnreg"] = registers
    own = _DIALECTS[target.vendor]
    entries = dict.fromkeys(("gpu.kernel", f"{own}kernel", *units), "unit")
    entries |= {name: _spelling(name, value) for name, value in (derived | given).items() if value is not None}
    if bad := [name for name in entries if not re.fullmatch(r"[A-Za-z_][\w.]*", str(name))]:
        raise ArgumentError(f"value_attrs: {bad[0]!r} is not the name of an attribute")
    foreign = tuple(prefix for prefix in _DIALECTS.values() if prefix != own)
    return "{" + ", ".join(f"{name} = {text}" for name, text in entries.items() if not name.startswith(foreign)) + "}"
