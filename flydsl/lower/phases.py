"""`Persistent`: all of a program's kernels as the phases of one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, cast

from flydsl import dtypes
from flydsl.errors import ScheduleError
from flydsl.lower.module import BLOCK, Grid, Module
from flydsl.lower.tiles import printer_named
from flydsl.schedule.fusion.phases import resized
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Called, Kernel
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import Expr
from flydsl.schedule.language.directives import Setting
from flydsl.schedule.pipeline import PHASE_THREADS, Scheduled
from flydsl.schedule.plans.records import Persistent
from flydsl.schedule.validate import MAX_ARGUMENTS
from flydsl.sizes import upper_bound

_COUNTERS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class Phased(Kernel):
    """Its `parts` run in turn. `scratch` holds the counters by which they do."""

    directive: Setting

    @cached_property
    def stores(self) -> list[Store]:
        return [store for part in self.parts for store in part.stores]

    @cached_property
    def exprs(self) -> list[Expr]:
        return [e for part in self.parts for e in part.exprs]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(b for part in self.parts for b in part.reads if b not in self.writes))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return (*dict.fromkeys(buffer for part in self.parts for buffer in part.writes), self.scratch[0][0])

    @property
    def fills(self) -> tuple[tuple[Buffer, bool | int | float], ...]:
        return (*(fill for part in self.parts for fill in part.fills), *self.scratch)

    def refuse(self, why: str) -> NoReturn:
        raise ScheduleError(f"persistent: {why}", kind="no plan", location=self.directive.location)


def launches(scheduled: Scheduled) -> list[Kernel]:
    """What is launched: the kernels themselves, or the one that holds them all."""
    kernels, directive = scheduled.kernels, scheduled.persistent
    if directive is None or not kernels:
        return kernels
    copies = {group.main for group in scheduled.groups if not group.members}  # into inputs, which are planned last
    kernels = [resized(kernel, scheduled.target) if kernel in copies else kernel for kernel in kernels]
    counters = Buffer("counters", "temporary", dtypes.int64, (_COUNTERS,), (1,))
    blocks = directive.arguments["blocks"] or 2 * scheduled.target.units
    plan = Persistent(threads=PHASE_THREADS, blocks=blocks, phases=len(kernels))
    whole = Phased(kernels[0].region, plan, "", scratch=((counters, 0),), parts=tuple(kernels), directive=directive)
    if (count := len(whole.reads) + len(whole.writes)) > MAX_ARGUMENTS:
        whole.refuse(f"the program has {count} arrays, and one launch takes {MAX_ARGUMENTS}; schedule a part of it")
    return [whole]


def expand(module: Module) -> str:
    whole, phases = cast(Phased, module.kernel), dict[str, Grid]()
    for number, kernel in enumerate(whole.parts):
        what = f"kernel {number} ({type(kernel.plan).__name__})"
        if isinstance(kernel, Called):
            whole.refuse(f"{what} has a launcher of its own, as hand-written kernels and sorts do")
        name, pointers = module.fresh("phase"), [module.pointers[b] for b in (*kernel.reads, *kernel.writes)]
        with module.block(f"def {name}({', '.join(f'{each}={each}' for each in dict.fromkeys(pointers))}):"):
            module.line(f"{BLOCK} = Index(fx.block_idx.x)")
            with module.phase(kernel) as grids:
                printer_named(kernel.plan.PRINTER)(module)
        (phases[name],) = grids
        if phases[name].threads != PHASE_THREADS:
            needs = f"{what} has blocks of {phases[name].threads} threads, and every phase needs {PHASE_THREADS}"
            whole.refuse(f"{needs}; pin a plan with that many")
    counts = [grid.blocks for grid in phases.values()]
    module.reach(sum(counts))
    module.line(f"blocks.run_phases({module.pointers[whole.writes[-1]]}, [{', '.join(phases)}], {counts})")
    module.overlaps = False  # its counters are filled just before it, so it is never a dependent launch
    blocks = min(whole.plan.pinned()["blocks"], max(map(upper_bound, counts)))
    return module.text(max(blocks, 1), PHASE_THREADS)
