"""Completes a `FlashAttention` record: the largest tiles that leave no register or byte of shared memory wanting."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from flydsl import sizes
from flydsl.errors import ScheduleError
from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.attention.exprs import OWN, Score
from flydsl.schedule.plans.attention.problem import Problem, rows_in_memory
from flydsl.schedule.plans.attention.records import FlashAttention
from flydsl.schedule.plans.attention.staging import WGMMA_DEPTH, Staging
from flydsl.schedule.plans.rows.geometry import ceil_div, round_up
from flydsl.targets import Target

MAX_SPLITS = 64
GROUP_ROWS, GROUP_WARPS = 64, 4
PADDING = 32  # of features, without TMA
_LIGHT_FEATURES = 96
_WGMMA_REGISTERS = {1: 200, 2: 196, 3: 128}  # that hold data, by the number of warpgroups
_DATA_REGISTERS = 176  # without TMA, of 256
_WAVE32_REGISTERS = 148  # the same for 16 bits on WMMA and `mma.sync`, whose operands take more of the rest
_EXTRA_REGISTERS = 8  # on CDNA, the unit for changed scores, 64-bit addresses and an order that LLVM picks
_PAIRED_WAVES, _USUAL_ROWS = 8, 128  # two waves for each of CDNA's SIMDs, and the rows of four
_MOST_REGISTERS = 1.5  # times the first: a pinned tile may spill, but not without end


class _Shape(NamedTuple):
    br: int
    bc: int
    warps: int
    stages: int
    crowding: float  # its registers, over those that it may have
    shared_bytes: int
    prefetches: bool = True
    is_alone: bool = False  # on CDNA: whether each SIMD gets only one wave, which nothing covers while it waits
    is_smallest: bool = False  # for its warps. A default plan may be, so a schedule can pin it however it spills


class Registers(NamedTuple):
    """What a thread holds without TMA: what it must, the next tile, and RDNA 3's second copy of its own rows."""

    needed: float
    next_tile: float
    copies: float
    room: float

    @property
    def prefetches(self) -> bool:
        return self.needed + self.next_tile <= self.room

    @property
    def hoists(self) -> bool:
        return not self.copies or self.needed + self.next_tile + self.copies <= self.room

    @property
    def overflows(self) -> bool:
        return self.needed > max(self.room, _DATA_REGISTERS)


def choose(problem: Problem, target: Target, pins: Pins) -> tuple[FlashAttention, str]:
    obstacle = _why_not_tma(problem, target)
    needs_tma = pins.get("tma") or pins.values.keys() & {"blocks", "pingpong"}
    if needs_tma and (obstacle or pins.get("tma") is False):
        message = f"tma, blocks and pingpong need TMA, but {obstacle or 'tma=False was given'}"
        raise pins.refusal(message, "no plan", "tma", "blocks", "pingpong")
    if not obstacle and pins.get("tma") is not False:
        try:
            return _with_tma(problem, target, pins), "TMA can read its matrices"
        except ScheduleError:
            if needs_tma:
                raise
            obstacle = "wgmma has no such tiles"
    shape = _fitting(_register_shapes(problem, target, pins), target, pins)
    splits = _splits(problem, pins, shape, target.units * max(8 // shape.warps, 1))
    plan = FlashAttention(br=shape.br, bc=shape.bc, warps=shape.warps, stages=shape.stages, splits=splits, tma=False)
    return plan, obstacle if obstacle and target.matrix == "wgmma" else "it holds attention"


def _why_not_tma(problem: Problem, target: Target) -> str | None:
    if target.matrix != "wgmma":
        return f"{target} has no TMA"
    if problem.dtype.bits != 16:
        return f"wgmma cannot multiply {problem.dtype} exactly"
    if not problem.views:
        return "a matrix is computed, or is not made of rows that are aligned to 16 bytes"
    is_crosswise = problem.is_wide and not all(view.contiguous for view in problem.views)
    return "a wide head's features are not contiguous" if is_crosswise else None


def _options(pins: Pins, name: str, usual: Sequence[int]) -> Sequence[int]:
    return [pins.get(name)] if name in pins.values else list(dict.fromkeys(usual))


def _fitting(shapes: Sequence[_Shape], target: Target, pins: Pins) -> _Shape:
    """The first that fits; else the one that spills least."""
    roomy = [shape for shape in shapes if shape.shared_bytes <= target.shared_bytes]
    if not roomy:
        least = min(shape.shared_bytes for shape in shapes)
        message = f"this needs {least:,} B of shared memory; {target} has {target.shared_bytes:,} B. Lower bc or stages"
        raise pins.refusal(message, "too big", "stages", "bc", "br")
    best = min(roomy, key=lambda shape: (not shape.prefetches, shape.is_alone, max(shape.crowding, 1)))
    if best.crowding > _MOST_REGISTERS and not best.is_smallest and pins.values.keys() & {"br", "bc", "warps"}:
        message = f"tiles of {best.br} x {best.bc} need far more registers than {best.warps} warps have"
        raise pins.refusal(f"{message}; lower br or bc, or add warps", "too big", "br", "bc", "warps")
    return best


def _splits(problem: Problem, pins: Pins, shape: _Shape, slots: int) -> int:
    space = problem.space.largest
    items, steps = sizes.upper_bound(problem.items(shape.br)), ceil_div(space.others, shape.bc)
    most = min(steps, MAX_SPLITS)
    if pins.get("splits", 1) > most:
        message = f"{pins.get('splits')} splits are too many for {steps} steps of {shape.bc}; {most} is the most"
        raise pins.refusal(message, "too big", "splits")

    def time(splits: int) -> float:
        """In steps. Starting and ending a walk takes about two, and a second kernel four."""
        return ceil_div(items * splits, slots) * (ceil_div(steps, splits) * space.repeats + 2) + 4 * (splits > 1)

    return int(pins.get("splits") or (min(range(1, most + 1), key=time) if items < 2 * slots else 1))


def _with_tma(problem: Problem, target: Target, pins: Pins) -> FlashAttention:
    space, staging = problem.space.largest, Staging.of(problem)
    features, slices = staging.features, staging.slices
    # With small heads the softmax takes as long as the products, so a third warpgroup has tensor cores to use.
    is_plain = problem.gain and isinstance(problem.weights[0], Score)
    is_light = is_plain and not (problem.keep or problem.rule_loads) and features <= _LIGHT_FEATURES
    usual = [n for n in ((3, 2, 1) if is_light else (2, 1)) if n == 1 or space.rows > (n - 1) ** 3 * GROUP_ROWS]
    if "warps" in pins.values or slices > 1:
        usual = [max(pins.get("warps", 0) // (GROUP_WARPS * slices), 1)]
    longest, shapes = round_up(space.others, WGMMA_DEPTH), []
    for br, bc in itertools.product(
        _options(pins, "br", [n * GROUP_ROWS for n in usual]),
        _options(pins, "bc", [min(n, longest) for n in ((128, 96, 64, 32) if is_light else (128, 64, 32))]),
    ):
        groups = br // GROUP_ROWS * slices
        warps = groups * GROUP_WARPS
        if br % GROUP_ROWS or groups > 3 or pins.get("warps", warps) != warps or bc % WGMMA_DEPTH or bc > 256:
            message = "with TMA, br is 64, 128 or 192, with 4 warps for each 64, and bc is a multiple of 16 up to 256"
            message = (
                f"with TMA, a head this wide takes br=64 and {slices * GROUP_WARPS} warps" if slices > 1 else message
            )
            raise pins.refusal(message, "no plan", "br", "bc", "warps")
        registers = len(problem.sums) * features // 2 + len(problem.own) * bc // 2 + bc // 4 * problem.is_forward
        for stages in _options(pins, "stages", (2,) if problem.is_forward and groups > 1 and features > 64 else (3, 2)):
            shared = staging.tile_bytes(br, bc, stages)
            shapes.append(_Shape(br, bc, warps, stages, registers / _WGMMA_REGISTERS[groups], shared))
    shape = _fitting(shapes, target, pins)
    splits = _splits(problem, pins, shape, target.units)
    items = sizes.upper_bound(problem.items(shape.br, splits))
    fields: dict[str, Any] = {name: getattr(shape, name) for name in ("br", "bc", "warps", "stages")}
    takes_turns = len(problem.sums) == 1 and shape.br > GROUP_ROWS and shape.stages > 1 and not problem.is_wide
    pingpong = pins.get("pingpong", takes_turns)
    if pingpong and shape.stages == 1:
        raise pins.refusal("warpgroups can take turns only with 2 stages or more", "no plan", "pingpong", "stages")
    blocks = pins.get("blocks", min(target.units, items))
    return FlashAttention(**fields, splits=splits, tma=True, blocks=blocks, pingpong=pingpong)


def lines_of(problem: Problem, target: Target) -> int:
    """How many of a wave's lanes have different rows, without TMA."""
    return 16 if target.matrix == "mfma" or (target.matrix == "wmma" and problem.dtype.bits == 16) else 8


def _tile_bytes(problem: Problem, bc: int) -> int:
    widths = [x.cols for x in problem.own] + [problem.region.cols] * len(problem.sums)
    return bc * sum(round_up(width, PADDING) for width in widths) * problem.dtype.itemsize


def registers_of(problem: Problem, target: Target, br: int, bc: int, warps: int) -> Registers:
    size, threads = problem.dtype.itemsize, warps * target.wave
    own = sum(round_up(x.cols, PADDING) for x in problem.own) * size / 4 * br / threads
    sums = (len(problem.sums) * round_up(problem.region.cols, PADDING) + len(problem.own) * bc) * br / threads
    room = _WAVE32_REGISTERS if target.wave == 32 and size == 2 else math.inf
    copies = own if target.isa == "gfx1100" and size == 2 else 0
    room -= 8 * bool(copies)  # the other operand is doubled too
    return Registers(own + sums, _tile_bytes(problem, bc) / 4 / threads, copies, room)


def _register_shapes(problem: Problem, target: Target, pins: Pins) -> list[_Shape]:
    space, size, lines = problem.space.largest, problem.dtype.itemsize, lines_of(problem, target)
    least, step = lines if size == 4 else 16, 64 // size
    usual = [4] if space.rows > 2 * least else [2, 4] if target.wave == 32 and size == 2 else [2]
    if target.isa == "gfx1100" and size == 2 and space.rows > 4 * least:
        usual.append(8)  # each of which fetches less of a tile
    if target.matrix == "mfma" and space.rows > 4 * least:
        usual.append(_PAIRED_WAVES)  # where only one block fits in shared memory
    if "br" in pins.values:
        usual = [next((n for n in (4, 2) if pins.get("br") % (n * least) == 0), 1)]
    lengths, shapes = [min(n * step, round_up(space.others, step)) for n in (2, 1)], []
    for warps in _options(pins, "warps", usual):
        heights = [n * least * warps for n in (2, 1) if n == 1 or space.rows > least * warps]
        for br, bc in itertools.product(_options(pins, "br", heights), _options(pins, "bc", lengths)):
            if br % (warps * least) or bc % step or warps * target.wave > target.max_threads:
                most = target.max_threads // target.wave
                message = f"on {target}, br is a multiple of {least} for each of up to {most} warps"
                raise pins.refusal(f"{message}, and bc a multiple of {step}", "no plan", "br", "bc", "warps")
            tile, held = _tile_bytes(problem, bc), registers_of(problem, target, br, bc, warps)
            crowding = (held.needed + held.next_tile) / _DATA_REGISTERS
            is_paired = target.matrix == "mfma" and warps == _PAIRED_WAVES
            # Two stages save a barrier, but are not worth a resident block.
            for stages in _options(pins, "stages", (2, 1) if 4 * tile <= target.shared_bytes or is_paired else (1,)):
                shape = _Shape(br, bc, warps, stages, crowding, tile * stages, held.prefetches)
                shapes.append(shape._replace(is_smallest=(br, bc) == (warps * least, step)))
    return _on_mfma(problem, target, shapes) if target.matrix == "mfma" else shapes


def _on_mfma(problem: Problem, target: Target, shapes: Sequence[_Shape]) -> list[_Shape]:
    """The most products for each read of shared memory come first."""
    shapes = [
        shape._replace(crowding=min(shape.crowding, 1))
        if holds_two_waves(problem, target, shape.br, shape.bc, shape.warps, shape.stages)
        else shape._replace(is_alone=True)
        for shape in shapes
    ]
    preferences: list[Callable[[_Shape], bool]] = [
        lambda shape: shape.stages == 1 or target.isa == "gfx950",  # whose loads into LDS need a second
        lambda shape: shape.warps < _PAIRED_WAVES or not shape.is_alone,  # so many cannot have more registers
        lambda shape: shape.br <= _USUAL_ROWS or sizes.upper_bound(problem.items(shape.br)) >= target.units,
    ]
    for is_preferred in preferences:
        shapes = list(filter(is_preferred, shapes)) or shapes
    return sorted(shapes, key=lambda shape: (-shape.br // shape.warps, -shape.stages, -shape.bc))


def holds_two_waves(problem: Problem, target: Target, br: int, bc: int, warps: int, stages: int) -> bool:
    """Whether the registers of a CDNA SIMD do, and shared memory has room for that many. Few rows fill fewer."""
    held, size = registers_of(problem, target, br, bc, warps), problem.dtype.itemsize
    are_plain = all(rows_in_memory(x, bc) for x in problem.others)
    is_direct = target.isa == "gfx950" and are_plain and stages > 1 and size == 2
    scores, columns = br * bc / (warps * target.wave), bc * lines_of(problem, target) / target.wave
    weights = len(problem.sums) * scores * size / 4 * (1 if problem.gain else 2)  # a gradient holds two steps'
    loaded = sum(max(e.dtype.itemsize, 2) / 4 * (scores if OWN in e.free else columns) for e in problem.rule_loads)
    is_modified = problem.is_forward and not isinstance(problem.weights[0], Score)
    working = _EXTRA_REGISTERS * (
        bool(problem.rule_loads) + 3 * is_modified + 4 * (not are_plain or problem.waits_in_step)
    )
    registers = held.needed + held.next_tile * (not is_direct) + weights + loaded + working
    shared = ceil_div(_PAIRED_WAVES, max(warps, 4)) * stages * _tile_bytes(problem, bc)
    return registers <= _DATA_REGISTERS and shared <= target.shared_bytes
