"""`FlashAttention`, with TMA and without, and `MaskSurvey`."""

from __future__ import annotations

from flydsl.lower.attention import few_queries
from flydsl.lower.attention.parts import ATTENTION, Parts
from flydsl.lower.module import Module
from flydsl.lower.spelling import tuple_of, type_name
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.plans.attention.exprs import OWN, BlockMask
from flydsl.schedule.plans.attention.fitting import (
    PADDING,
    holds_two_waves,
    lines_of,
    registers_of,
)
from flydsl.schedule.plans.attention.limits import descends
from flydsl.schedule.plans.attention.planning import AttentionKernel
from flydsl.schedule.plans.attention.problem import Problem
from flydsl.schedule.plans.attention.program import PRODUCER_THREADS
from flydsl.schedule.plans.attention.staging import Staging
from flydsl.schedule.plans.attention.tile_bounds import in_partial_tiles
from flydsl.schedule.plans.rows.geometry import round_up
from flydsl.sizes import gcd, upper_bound

_CACHED_BYTES = 16 << 20  # of other rows, that the heads of a band may read
_DIRECT_REGISTERS = 256
_BLOCK_MASK_WIDTH = 4


def expand(module: Module) -> str:
    kernel = module.kernel
    if not isinstance(kernel, AttentionKernel):
        return _block_mask(module)
    if kernel.plan.pinned().get("share_keys"):
        return few_queries.expand(module)
    problem, plan, options = Problem.of(kernel.region), kernel.plan.pinned(), {}
    parts = Parts(module, problem.space, (plan["br"], plan["bc"]), plan["splits"])
    if kernel.lists:
        options = {"lists": _lists(module, kernel.lists.buffer), "descending": kernel.lists.descending}
    elif kernel.limits:
        options = {"limits": parts.limits(kernel.limits), "descending": descends(kernel.limits)}
    if options:
        options["band"] = _band(problem, kernel.of_queries)
    tiling = parts.tiling(**options)
    if not problem.summed:
        return _score_sums(parts, problem, tiling)
    return _with_tma(parts, kernel, problem, tiling) if plan["tma"] else _in_registers(parts, problem, tiling)


def _lists(module: Module, buffer: Buffer) -> str:
    return f"{ATTENTION}.Lists({module.pointers[buffer]}, {module.extent(*buffer.shape[:3])})"


def _band(problem: Problem, sums: Buffer | None) -> int:
    buffers = [*(load.buffer for x in problem.others for load in x.loads), *filter(None, [sums])]
    each = sum(buffer.nbytes for buffer in buffers) // upper_bound(problem.layers)
    multiple = gcd(problem.layers)
    return next((n for n in range(min(_CACHED_BYTES // max(each, 1), multiple), 1, -1) if multiple % n == 0), 1)


def _block_mask(module: Module) -> str:
    (store,) = module.kernel.stores
    if not isinstance(survey := store.value, BlockMask):
        raise TypeError(f"a region with attention needs an AttentionKernel, not a {type(module.kernel).__name__}")
    parts, keep = Parts(module, survey.space, survey.tile), next(iter(survey.operands[2:]), None)
    bounds = parts.function("bounds", parts.scope(), [], survey.operands[:2])
    arguments = f"{parts.tiling()}, {parts.rule(_BLOCK_MASK_WIDTH, keep)}, {_lists(module, store.buffer)}"
    module.line(f"{ATTENTION}.survey({arguments}, by_row={bool(keep and OWN in keep.free)}, bounds={bounds})")
    return module.text(module.kernel.region.rows, module.kernel.plan.pinned()["threads"])


def _pairs(parts: Parts, problem: Problem, width: int) -> str:
    sides = zip(problem.own, problem.paired, strict=True)
    pairs = (
        f"({parts.matrix('own', own, width)}, {parts.matrix('other', problem.others[k], width, is_tiled=True)})"
        for own, k in sides
    )
    return f"[{', '.join(pairs)}]"


def _score_sums(parts: Parts, problem: Problem, tiling: str) -> str:
    module, plan = parts.module, parts.module.kernel.plan.pinned()
    width = module.target.access_bytes // problem.dtype.itemsize
    arguments = _pairs(parts, problem, width), parts.rule(width, problem.keep, problem), parts.results(problem, width)
    module.line(f"{ATTENTION}.sum_scores({tiling}, {', '.join(arguments)}, dtype={type_name(problem.dtype)})")
    return module.text(problem.items(plan["br"], plan["splits"]), plan["warps"] * module.target.wave)


def _in_registers(parts: Parts, problem: Problem, tiling: str) -> str:
    module, plan, target = parts.module, parts.module.kernel.plan.pinned(), parts.module.target
    width = target.access_bytes // problem.dtype.itemsize

    # A thread transposes this many features of a summed matrix at once; more, if every thread still has some.
    across, padded = PADDING // lines_of(problem, target), round_up(problem.region.cols, PADDING)
    vectors = plan["bc"] * padded // (width * plan["warps"] * target.wave)
    if padded % (2 * PADDING) == 0 and 2 * across <= min(vectors, width):
        across *= 2
    pairs = _pairs(parts, problem, width)
    summed = [parts.matrix("summed", problem.others[k], across, is_tiled=True) for k in problem.summed]
    # On CDNA, what the scores of a vector share would take a register for each of them. Only loads gain from vectors.
    ahead = problem.rule_loads if target.matrix == "mfma" and problem.can_load_ahead else None
    rule = parts.rule(width, problem.keep, problem, ahead or (), is_scalar=ahead is not None)
    results = parts.results(problem, width)
    arguments = f"{tiling}, {pairs}, [{', '.join(summed)}], {rule}, {results}"
    arguments += f", dtype={type_name(problem.dtype)}, stages={plan['stages']}"
    shape, threads = (plan["br"], plan["bc"], plan["warps"]), plan["warps"] * target.wave
    if target.matrix == "mfma":
        module.line(f"{ATTENTION}.on_mfma({arguments}{', interleave=False' * problem.waits_in_step})")
        is_capped = holds_two_waves(problem, target, *shape, plan["stages"])
    else:
        held = registers_of(problem, target, *shape)
        arguments += ", prefetch=False" * (not held.prefetches) + ", hoist=False" * (not held.hoists)
        module.line(f"{ATTENTION}.in_registers({arguments})")
        # Tiles are sized for these registers. Where WMMA has more, reaching them takes extra instructions.
        is_capped = target.matrix == "wmma" and target.max_registers > _DIRECT_REGISTERS
        is_capped |= target.vendor == "nvidia" and not held.prefetches  # or ptxas may settle for far fewer
    resident = max(target.register_file // (_DIRECT_REGISTERS * threads), 1) if is_capped else None
    return module.text(problem.items(plan["br"], plan["splits"]), threads, blocks_per_unit=resident)


def _with_tma(parts: Parts, kernel: AttentionKernel, problem: Problem, tiling: str) -> str:
    module, plan, host, sources = parts.module, kernel.plan.pinned(), {}, []
    staging = Staging.of(problem, adds_queries=kernel.of_queries is not None)
    for x, view, depth, paging in (*staging.own, *staging.others):
        atom = module.fresh(f"map_{x.row}")
        start = f"fx.get_iter({module.pointers[view.buffer]})" + (f" + {view.start}" if view.start else "")
        tensor = f"fx.make_view({start}, fx.make_layout({view.shape}, {view.strides}))"
        tile = (plan["br"] if x.row == OWN else gcd(plan["bc"], paging.size) if paging else plan["bc"], depth)
        host[atom] = f"blocks.matmul.tma_atom({tensor}, {tile}{'' if view.contiguous else ', contiguous=0'})"
        outer = f", lambda batch, split: {tuple_of([module.index(i) for i in view.outer])}" if view.outer else ""
        sources.append(module.assign(x.row, f"blocks.matmul.Matrices({atom}{outer}), {x.cols}, {depth}"))

    options: dict[str, object] = {"paired": problem.paired, "summed": staging.summed}
    options |= {name: plan[name] for name in ("stages", "blocks", "pingpong")}
    shape, room = (plan["br"], plan["bc"], plan["stages"]), module.target.shared_bytes
    columns = staging.columns if staging.tile_bytes(*shape) + staging.column_bytes(*shape[1:]) <= room else ()
    if staging.tile_bytes(*shape, resident=2) + staging.column_bytes(*shape[1:]) * bool(columns) <= room:
        options["resident"] = 2
    if problem.is_forward:
        options["overlap"] = len(staging.others) > 1
    if any(x.paging for x in staging.others):
        finders = {paging: parts.pages(paging) for paging in dict.fromkeys(x.paging for x in staging.others) if paging}
        options["pages"] = tuple_of([finders[x.paging] if x.paging else "None" for x in staging.others])
    if staging.slices > 1:
        options["slices"] = staging.slices
    if kernel.tickets:
        options["tickets"] = module.pointers[kernel.tickets]
    if kernel.of_queries:
        options["of_keys"] = [len(e.depths) for e in problem.sums].index(2)
        options["of_queries"] = module.pointers[kernel.of_queries]
    given = [f"{name}={value}" for name, value in options.items()]
    own, others = (", ".join(side) for side in (sources[: len(problem.own)], sources[len(problem.own) :]))
    partly = problem.keep
    if partly and kernel.lists and kernel.lists.survey and gcd(problem.space.others) % plan["bc"] == 0:
        partly = in_partial_tiles(partly, problem.space, shape[:2])
    rule, results = parts.rule(2, problem.keep, problem, columns, partly=partly), parts.results(problem, 2)
    engine = "HopperBackward" if kernel.of_queries else "Hopper"
    module.line(f"{ATTENTION}.{engine}({tiling}, [{own}], [{others}], {', '.join(given)}).run({rule}, {results})")
    threads = PRODUCER_THREADS + plan["warps"] * module.target.wave
    return module.text(plan["blocks"], threads, blocks_per_unit=1, host=host)
