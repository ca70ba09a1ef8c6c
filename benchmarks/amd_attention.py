"""What can be said of AMD's causal attention without a card. `python -m benchmarks.amd_gemm` prints it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import flydsl.graph as fg
from benchmarks.amd_code import Loop, matrix_loops
from flydsl.backend import simulator
from flydsl.dtypes import DType, as_dtype

SHAPE = (4, 32, 4096, 128)
HEADER = (
    f"Causal attention of {' x '.join(map(str, SHAPE))}. A loop counts all its branches, the rare rescaling too.\n"
    "| Target | Kernel | Tile | Loop | Matrix | VALU | VGPRs | Spills | LDS conflicts |\n"
    f"{'|---' * 9}|"
)


class Figures(NamedTuple):
    """`loops` end with the one for tiles below the diagonal. On CDNA another comes first, for the tiles on it."""

    kernel: Any
    loops: list[Loop]
    bank_conflicts: int | None


@fg.jit
def _causal(q: fg.Tensor, k: fg.Tensor, v: fg.Tensor) -> fg.Tensor:
    return fg.flash_attention(q, k, v, causal=True).named("out")


def measure(target: str, dtype: DType, depth: int = SHAPE[3]) -> Figures:
    """For the default plan."""
    (kernel,) = _causal.compile(*[fg.spec((*SHAPE[:3], depth), dtype)] * 3, target=target).kernels
    arrays = [np.ones((1, 1, kernel.plan.br, depth), dtype.numpy)] * 3  # every block does the same in LDS
    one_block = _causal.compile(*arrays, target=target, schedule=lambda s: s["out"].plan(kernel.plan))
    with simulator.session() as run:
        one_block(*arrays)
    conflicts = run.total.bank_conflicts if run.total.shared_requests else None  # a real card ran it
    return Figures(kernel, matrix_loops(kernel.assembly), conflicts)


def table(targets: Sequence[str], dtypes: Sequence[str]) -> Iterator[str]:
    yield HEADER
    for target in targets:
        for name in dtypes:
            kernel, loops, conflicts = measure(target, as_dtype(name))
            used = (
                f"{kernel.resources.registers} | {kernel.resources.spills} | {'' if conflicts is None else conflicts}"
            )
            for steps, loop in zip(("", ", on the diagonal"), reversed(loops), strict=False):
                counts = f"{loop.instructions} | {loop.matrix} | {loop.valu}"
                yield f"| {target} | {name}{steps} | {kernel.plan.br}x{kernel.plan.bc} | {counts} | {used} |"
