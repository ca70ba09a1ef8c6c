"""What can be said of AMD's matrix kernels without a card: their main loops, registers and LDS bank conflicts.

Run it as `python -m benchmarks.amd_gemm`. It prints no times, because it measures none.
"""

from __future__ import annotations

import argparse
import math
import re
from dataclasses import dataclass, replace

import numpy as np

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.dtypes import DType, as_dtype

SIDE = 4096
WORK = 64 * 64 * 32  # multiply-adds of one wave, for which the instructions are counted

# ROCm/FlyDSL 0.5.0 with a tile of 128 x 128 x 64 and B preshuffled. Its loop holds two steps, so four times WORK.
# Each entry has the loop's instructions, its MFMA, its VALU, and the VGPRs.
PEER = {
    ("gfx942", "float16"): (237, 128, 0, 144),
    ("gfx942", "bfloat16"): (255, 128, 16, 150),
    ("gfx950", "bfloat16"): (185, 64, 16, 136),
}
PEER_UNITS = 4


@dataclass(frozen=True)
class Figures:
    """`others` and `valu` count the main loop's instructions for each WORK, leaving out the matrix instructions."""

    tile: str
    instructions: int
    matrix: int
    others: float
    valu: float
    registers: int
    spills: int
    bank_conflicts: int | None


def main_loop(assembly: str) -> list[str]:
    """The opcodes of the innermost loop that has the most matrix instructions."""
    lines = [line.split(";")[0].strip() for line in assembly.splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    loops = []
    for end, line in enumerate(lines):
        if (jump := re.fullmatch(r"s_c?branch\w* (\S+)", line)) and labels.get(jump[1], end) < end:
            body = lines[labels[jump[1]] : end + 1]
            loops.append([text.split()[0] for text in body if text and not text.startswith(".")])
    return max(loops, key=lambda loop: (sum(map(_is_matrix, loop)), -len(loop)))


def _is_matrix(opcode: str) -> bool:
    return opcode.startswith(("v_mfma", "v_wmma"))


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
    matrix = sum(map(_is_matrix, loop))
    units = matrix * math.prod(plan.atom) / WORK
    valu = sum(opcode.startswith("v_") for opcode in loop) - matrix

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

    tile, used = "x".join(map(str, plan.tile)), kernel.resources
    return Figures(
        tile, len(loop), matrix, (len(loop) - matrix) / units, valu / units, used.registers, used.spills, conflicts
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=["gfx942", "gfx950"])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16"])
    parser.add_argument("--orders", nargs="+", default=["nt", "nn"], choices=["nt", "nn", "tn", "tt"])
    options = parser.parse_args()

    print(f"Products of {SIDE} x {SIDE} matrices. 'Others' and 'VALU' are for each wave's 64x64x32 of work.\n")
    print("| Target | Kernel | Tile | Loop | Matrix | Others | VALU | VGPRs | Spills | LDS conflicts |")
    print("|---" * 10 + "|")
    for target in options.targets:
        for name in options.dtypes:
            for order in options.orders:
                f = measure(target, as_dtype(name), order)
                counts = f"{f.instructions} | {f.matrix} | {f.others:.1f} | {f.valu:.1f} | {f.registers} | {f.spills}"
                print(f"| {target} | {name} {order} | {f.tile} | {counts} | {f.bank_conflicts} |", flush=True)
            if (target, name) in PEER:
                total, matrix, valu, registers = PEER[target, name]
                counts = (
                    f"{total} | {matrix} | {(total - matrix) / PEER_UNITS:.1f} | {valu / PEER_UNITS:.1f} | {registers}"
                )
                print(f"| {target} | {name}, ROCm/FlyDSL, B preshuffled | 128x128x64 | {counts} | 0 | |")


if __name__ == "__main__":
    main()
