"""Plans `MmaTile` on MFMA, WMMA and `mma.sync`, where every warp both loads and multiplies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from flydsl.schedule.language.pins import Pins
from flydsl.schedule.plans.dot.atoms import Atom, atoms_for
from flydsl.schedule.plans.dot.engine import (
    Engine,
    Offer,
    block_order,
    estimate,
    instructions,
    split_choices,
    splittable,
    step_for,
)
from flydsl.schedule.plans.dot.fitting import Flaw, Needs, Search, resource_flaw
from flydsl.schedule.plans.dot.problem import Operand, Problem
from flydsl.schedule.plans.dot.records import DotPlan, MmaTile
from flydsl.schedule.plans.rows.geometry import ceil_div, power_above
from flydsl.sizes import is_dynamic
from flydsl.targets import Target

WORKING_REGISTERS = 16  # for addresses
MAX_WARPS = 4  # along one side, unless a schedule asks for more
MAX_UNROLLED = 1024  # matrix instructions in one wave's step
LONG_EPILOGUE = 22  # instructions for an element
_FIELDS = {field.name for field in dataclasses.fields(DotPlan)}
_FIELDS |= {"warps_m", "warps_n", "atom", "cluster", "producer_warps"}

# bm, bn, the bytes of a row in one step, warps_m, warps_n, stages
_SMALL = ((64, 64, 128, 2, 2, 2), (32, 32, 128, 2, 2, 2), (16, 16, 128, 1, 1, 2), (16, 16, 64, 1, 1, 1))
_RDNA = ((128, 128, 64, 2, 4, 2), (128, 64, 64, 2, 2, 2))
_DEEP = ((64, 64, 128, 2, 2, 4), (32, 32, 128, 2, 2, 6))  # for few tiles, where little else hides the waits
_NVIDIA = (
    *_DEEP,
    (128, 256, 128, 2, 4, 3),
    (128, 128, 128, 2, 2, 3),
    (128, 128, 128, 2, 4, 3),
    (128, 128, 64, 2, 4, 3),
    (128, 64, 128, 2, 2, 3),
)
# Four warps on 128 x 128 with long steps spill. With short ones, that tile and a larger one suit 99 KiB too.
_OTHER_NVIDIA = (
    *(shape for shape in _NVIDIA if shape != (128, 128, 128, 2, 2, 3)),
    (128, 256, 64, 2, 4, 4),
    (128, 128, 64, 2, 2, 3),
)
_SHAPES = {
    "gfx90a": ((256, 128, 128, 4, 2, 1), (128, 128, 128, 2, 2, 1), (128, 64, 128, 2, 2, 1)),
    "gfx942": ((256, 128, 128, 4, 2, 1), (128, 128, 128, 2, 2, 1), (128, 64, 128, 2, 2, 1)),
    "gfx950": ((256, 256, 128, 2, 4, 2), (256, 128, 128, 4, 2, 2), (128, 128, 128, 2, 2, 2), (128, 64, 128, 2, 2, 2)),
    "gfx1100": _RDNA,
    "gfx1201": _RDNA,
    "gfx1250": ((256, 256, 128, 4, 4, 2), (128, 128, 128, 2, 2, 2), *_RDNA),
    "sm_80": _OTHER_NVIDIA,
    "sm_89": _OTHER_NVIDIA,
    "sm_90": _NVIDIA,
}
# Tiles with a side that is no power of two, for a count of units that is none either.
_FILLING = {
    "gfx942": (
        (224, 256, 128, 2, 2, 1),
        (192, 256, 128, 2, 4, 1),
        (256, 192, 128, 4, 2, 1),
        (128, 224, 128, 4, 1, 1),
        *((bm, 128, 128, 2, 2, 1) for bm in (224, 192, 160, 96)),
    ),
}
_WORTH_FILLING = 0.93  # the most of the usual tiles' time that such a tile may take
_MOST_SUMS_TRANSPOSING = 192 * 256  # a larger tile leaves no registers to transpose an operand in


def atom_of(problem: Problem, target: Target, plan: MmaTile) -> Atom:
    return next(atom for atom in atoms_for(problem, target) if atom.shape == plan.atom)


def _side(pins: Pins, side: str, extent: int, size: int, warps: int, atom: int) -> tuple[int, int]:
    """A block's extent along m or n, and its warps."""
    pinned = pins.get(f"warps_{side}")
    step = atom * (pinned or 1)
    block = pins.get(
        f"b{side}", step * min(max(size // atom // power_above(pinned or 1), 1), power_above(ceil_div(extent, step)))
    )
    wanted = min(warps * max(power_above(block) // size, 1), MAX_WARPS)
    return block, pinned or math.gcd(wanted, max(block // atom, 1))


def _filling_shapes(problem: Problem, target: Target, pins: Pins) -> Iterator[tuple[int, ...]]:
    """Those that leave clearly less of the units idle than the usual tiles do, for a product of plain matrices."""
    is_plain = all(x.is_aligned(16) and x.dtype.itemsize <= 2 for x in problem.operands) and len(problem.bs) <= 2
    if not is_plain or is_dynamic(*problem.extents) or pins.values.keys() - {"group", "blocks"}:
        return

    def busiest(bm: int, bn: int, *_: int) -> int:
        """The sums that the busiest unit computes."""
        across = ceil_div(problem.n, bn // len(problem.bs))  # two products share a tile's columns
        return ceil_div(problem.batch * ceil_div(problem.m, bm) * across, target.units) * bm * bn

    usual = busiest(*_SHAPES[target.isa][0])
    transposes = [x.along == "rows" for x in problem.operands]
    for shape in _FILLING.get(target.isa, ()):
        bm, bn = shape[:2]
        # A thread could not transpose its share of an odd side in wide pieces.
        is_odd = bn != power_above(bn)
        is_awkward = transposes[is_odd] or (any(transposes) and bm * bn > _MOST_SUMS_TRANSPOSING)
        is_awkward |= is_odd and len(problem.bs) > 1
        is_large = bm <= problem.m and bn <= problem.n and 2 * problem.points >= target.units * bm * bn
        if is_large and not is_awkward and busiest(bm, bn) <= _WORTH_FILLING * usual:
            yield shape


def _candidates(problem: Problem, target: Target, pins: Pins) -> Iterator[MmaTile]:
    atoms = [atom for atom in atoms_for(problem, target) if pins.get("atom", atom.shape) == atom.shape]
    atom = next((atom for atom in atoms if pins.get("bk", 0) % atom.shape[2] == 0), atoms[0])
    size = atom.types[0].itemsize
    shapes = (*_SHAPES[target.isa], *_SMALL, *_filling_shapes(problem, target, pins))
    for bm, bn, nbytes, warps_m, warps_n, stages in dict.fromkeys(shapes):
        bm, warps_m = _side(pins, "m", problem.m, bm, warps_m, atom.shape[0])
        bn, warps_n = _side(
            pins, "n", problem.n, bn // power_above(len(problem.bs)) or 1, warps_n, max(atom.shape[1], 16)
        )
        least = atom.slice_bytes(target) // size
        tile = (bm, bn, step_for(problem, pins, max(nbytes // size, least), least))
        for splits in split_choices(problem, target, pins, tile):
            chosen: dict[str, Any] = {
                "bm": bm,
                "bn": bn,
                "bk": tile[2],
                "warps_m": warps_m,
                "warps_n": warps_n,
                "splits": splits,
            }
            chosen |= {"stages": stages, "cluster": 1, "producer_warps": 0, "atom": atom.shape}
            yield MmaTile(**(chosen | block_order(problem, pins, tile, splits) | pins.values))


def is_copied(operand: Operand, atom: Atom, target: Target, stages: int) -> bool:
    """Whether it reaches shared memory without passing through registers."""
    can_copy = stages != 1 and (target.vendor == "nvidia" or target.isa == "gfx950")
    transposable = (2, 8) if target.vendor == "nvidia" else (2,)
    keeps_form = operand.dtype in atom.types and (operand.along == "cols" or operand.dtype.itemsize in transposable)
    is_aligned = bool(operand.window_vectors) or operand.is_aligned(4 if target.vendor == "nvidia" else 16)
    return can_copy and keeps_form and is_aligned


def _needs(problem: Problem, target: Target, plan: MmaTile) -> Needs:
    fields, atom, count = plan.pinned(), atom_of(problem, target, plan), len(problem.bs)
    (bm, bn, bk), size = plan.tile, atom.types[0].itemsize
    threads = fields["warps_m"] * fields["warps_n"] * target.wave
    rows, cols = bm // fields["warps_m"], count * bn // fields["warps_n"]
    stage = (bm + count * bn) * bk * size
    sums = rows * cols * problem.accumulator.itemsize
    fragments = 2 * (rows + cols) * min(atom.slice_bytes(target), bk * size)  # two slices, or two copies of one
    held = sum(
        # Transposing takes registers for both forms.
        (2 if operand.along == "rows" and size != 2 else 1)
        * extent
        * bk
        * sum(load.dtype.itemsize for load in operand.loads if len(load.free) > 1)
        for operand, extent in zip(problem.operands, (bm, *[bn] * count), strict=True)
        if not is_copied(operand, atom, target, fields["stages"])
    )
    registers = ((sums + fragments) // target.wave + held // threads) // 4 + WORKING_REGISTERS
    return Needs(threads, fields["stages"] * stage, registers)


def _flaw(problem: Problem, target: Target, plan: MmaTile) -> Flaw | None:
    fields, atom, count = plan.pinned(), atom_of(problem, target, plan), len(problem.bs)
    (bm, bn, bk), size = plan.tile, atom.types[0].itemsize
    for side, extent in zip("mn", atom.shape, strict=False):
        block, warps = fields[f"b{side}"], fields[f"warps_{side}"]
        if block % (step := warps * extent):
            message = f"{warps} warps of {extent} along {side} do not divide b{side}={block}; use a multiple of {step}"
            return Flaw(message, "illegal", (f"b{side}", f"warps_{side}"))
    if bk % (step := math.lcm(atom.shape[2], 16 // size)):
        return Flaw(f"a step of bk={bk} is not whole instructions; use a multiple of {step}", "illegal", ("bk",))
    if "registers" in (plan.cache_a, plan.cache_b):
        return Flaw(f"on {target} this dot's operands go through shared memory", "no plan", ("cache_a", "cache_b"))

    needs = _needs(problem, target, plan)
    room = min(target.max_registers, target.register_file // min(needs.threads, target.max_threads))
    if flaw := resource_flaw(target, *needs, room):
        return flaw
    if (calls := count * bm * bn * bk * target.wave // (needs.threads * math.prod(atom.shape))) > MAX_UNROLLED:
        return Flaw(
            f"a step of {bk} unrolls into {calls:,} instructions; {MAX_UNROLLED:,} is the most", "too big", ("bk",)
        )
    return None


def useful_rate(atom: Atom, rows: int, cols: int, bk: int, warps: tuple[int, int]) -> float:
    """A warp's small tile spends its time reading shared memory, and a unit has four matrix units to feed."""
    useful = 1.3 / (1 + 8 / rows + 8 / cols + 8 / (bk * atom.types[0].itemsize))
    return atom.rate * useful * min(math.prod(warps) / 4, 1)


def _cost(problem: Problem, target: Target, plan: MmaTile) -> float:
    fields, atom = plan.pinned(), atom_of(problem, target, plan)
    rows, cols = fields["bm"] // fields["warps_m"], len(problem.bs) * fields["bn"] // fields["warps_n"]
    rate = useful_rate(atom, rows, cols, fields["bk"], (fields["warps_m"], fields["warps_n"]))
    if target.matrix == "mma.sync" and rows * cols >= 64 * 64 and instructions(problem.epilogue) > LONG_EPILOGUE:
        rate *= 0.7  # beside so many sums, it would spill
    stages, resident = fields["stages"], _needs(problem, target, plan).resident(target)
    ahead = min(stages - 1 if is_copied(x, atom, target, stages) else 1 for x in problem.operands)
    return estimate(problem, target, plan.tile, fields["splits"], rate, ahead=ahead, resident=resident)


def _offer(problem: Problem, target: Target, pins: Pins) -> Offer | None:
    atoms = atoms_for(problem, target)
    if not atoms or pins.get("producer_warps") or pins.get("cluster", 1) > 1 or pins.values.keys() - _FIELDS:
        return None
    if pins.get("atom", atoms[0].shape) not in [atom.shape for atom in atoms]:
        shapes = " and ".join(str(atom.shape) for atom in atoms)
        raise pins.refusal(f"{target} has no atom {pins.get('atom')} for this dot; it has {shapes}", "no plan", "atom")
    search = Search(partial(_candidates, problem, target), partial(_flaw, problem, target))
    plan = min(splittable(problem, pins, search.fitting(pins)), key=partial(_cost, problem, target))
    fields, (bm, bn, _) = plan.pinned(), plan.tile
    parts = problem.parts(bm, bn, fields["warps_m"], fields["warps_n"])
    return Offer(plan, _cost(problem, target, plan), f"{target} has matrix instructions for this dot", parts)


ENGINE = Engine("mma_tile", MmaTile, _offer)
