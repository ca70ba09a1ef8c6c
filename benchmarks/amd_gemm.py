"""What can be said of AMD's matrix kernels without a card: their main loops, registers and LDS bank conflicts.

`python -m benchmarks.amd_gemm` prints this part of the benchmark alone, and the same for attention, for any targets
and dtypes. It has no times.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import flydsl.graph as fg
from benchmarks import amd_attention
from benchmarks.amd_code import Loop, main_loop
from flydsl.backend import simulator
from flydsl.dtypes import DType, as_dtype

SIDE = 4096
TARGETS, ORDERS = ("gfx942", "gfx950"), ("nt", "nn", "tn", "tt")
HEADER = (
    f"Products of {SIDE} x {SIDE} matrices. 'Others' and 'VALU' are for each wave's 64x64x32 of work.\n"
    "| Target | Kernel | Tile | Loop | Matrix | Others | VALU | VGPRs | Spills | LDS conflicts |\n"
    f"{'|---' * 10}|"
)

# ROCm/FlyDSL 0.5.0 with a tile of 128 x 128 x 64 and B preshuffled: its loop's instructions, MFMA and VALU, and its
# VGPRs. The loop holds two steps, in which a wave multiplies four times 64x64x32.
PEER = {
    ("gfx942", "float16"): (237, 128, 0, 144),
    ("gfx942", "bfloat16"): (255, 128, 16, 150),
    ("gfx950", "bfloat16"): (185, 64, 16, 136),
}


class Figures(NamedTuple):
    tile: str
    loop: Loop
    registers: int
    spills: int
    bank_conflicts: int | None
    kernel: Any = None


def _product(order: str) -> fg.JitFunction:
    """`order` has a letter for A and one for B: "t" if it is stored transposed, else "n"."""

    def product(a: fg.Tensor, b: fg.Tensor) -> fg.Tensor:
        return ((a.mT if order[0] == "t" else a) @ (b.mT if order[1] == "t" else b)).named("out")

    return fg.jit(product)


def measure(target: str, dtype: DType, order: str = "nt") -> Figures:
    """For the default plan of a product of two square matrices."""
    spec = fg.spec((SIDE, SIDE), dtype)
    (kernel,) = _product(order).compile(spec, spec, target=target).kernels
    plan, loop = kernel.plan, main_loop(kernel.assembly)
    if loop is None:
        raise ValueError(f"{target} has no matrix instruction for {dtype}")

    # Every block does the same in LDS, so one block of the same plan shows all conflicts.
    shapes = (plan.bm, 3 * plan.bk), (3 * plan.bk, plan.bn)
    stored = [shape[::-1] if letter == "t" else shape for shape, letter in zip(shapes, order, strict=True)]
    arrays = [np.ones(shape, dtype.numpy) for shape in stored]
    one_block = _product(order).compile(
        *arrays, target=target, schedule=lambda s: s["out"].plan(replace(plan, group=1))
    )
    with simulator.session() as run:
        one_block(*arrays)
    conflicts = run.total.bank_conflicts if run.total.shared_requests else None  # a real card ran it

    used = kernel.resources
    return Figures("x".join(map(str, plan.tile)), loop, used.registers, used.spills, conflicts, kernel)


def _line(target: str, kernel: str, figures: Figures) -> str:
    loop, conflicts = figures.loop, "" if figures.bank_conflicts is None else figures.bank_conflicts
    counts = f"{loop.instructions} | {loop.matrix} | {loop.others_per_tile:.1f} | {loop.valu_per_tile:.1f}"
    return f"| {target} | {kernel} | {figures.tile} | {counts} | {figures.registers} | {figures.spills} | {conflicts} |"


def table(targets: Sequence[str], dtypes: Sequence[str], orders: Sequence[str]) -> Iterator[str]:
    yield HEADER
    for target in targets:
        for name in dtypes:
            for order in orders:
                yield _line(target, f"{name} {order}", measure(target, as_dtype(name), order))
            if (target, name) in PEER:
                instructions, matrix, valu, registers = PEER[target, name]
                peer = Figures("128x128x64", Loop(instructions, matrix, valu, tiles=4), registers, 0, None)
                yield _line(target, f"{name}, ROCm/FlyDSL, B preshuffled", peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--orders", nargs="+", default=ORDERS, choices=ORDERS)
    options = parser.parse_args()
    products = table(options.targets, options.dtypes, options.orders)
    for line in itertools.chain(products, [""], amd_attention.table(options.targets, options.dtypes)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
