"""Why the fields of a `LoopNest` have their values, and the loops that follow from them."""

from __future__ import annotations

import math

from flydsl.schedule.ir.funcs import Pipeline
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.plans.nest.estimate import estimate
from flydsl.schedule.plans.nest.layout import Layout
from flydsl.schedule.plans.nest.records import LoopNest
from flydsl.schedule.plans.wording import counted, grid_of
from flydsl.sizes import upper_bound
from flydsl.targets import Target


def nest_reasons(kernel: Kernel, target: Target) -> dict[str, str]:
    assert isinstance(kernel.region, Pipeline) and isinstance(kernel.plan, LoopNest)
    layout = Layout(kernel.region, kernel.plan, target)
    found, last = estimate(layout), layout.phases[-1]
    each = found.work.instructions / upper_bound(math.prod(kernel.region.root.shape))
    sizes = f"the lowest estimated time, with {each:.0f} instructions a result and {grid_of(found.blocks, target)}"
    warm_up = max(last.warm_up, layout.warm_up)
    loop = f"{counted(warm_up, 'more step')} at the start fill the sliding windows" if warm_up else "nothing slides"
    return {
        **dict.fromkeys(("threads", "box", "tile"), sizes),
        **dict.fromkeys(("axis", "steps", "turns", "sliding"), loop),
        "order": "neighbouring threads take neighbours in memory",
        "shared": "a block computes these once for all its threads" if layout.tiles else "registers hold each stage",
        "prefetch": "a step's loads then overlap the work of the step before" if last.prefetch else "no step waits",
        "shuffle": f"{sum(last.halo)} lanes of a wave only compute its halo" if last.shuffle else "lanes share nothing",
        "terms": "a longer reduction keeps a loop, for shorter code",
    }
