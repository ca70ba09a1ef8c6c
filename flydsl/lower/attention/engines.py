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
    stored_features,
    tma_bytes,
)
from flydsl.schedule.plans.attention.limits import descends
from flydsl.schedule.plans.attention.planning import AttentionKernel
from flydsl.schedule.plans.attention.problem import Problem, round_up
from flydsl.sizes import gcd, upper_bound

_CACHED_BYTES = 16 << 20  # of other rows, that the heads of a band may read
_DIRECT_REGISTERS = 256
_BLOCK_MASK_WIDTH = 4
_PRODUCER_THREADS = 128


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
        options["band"] = _band(problem)
    return (_with_tma if plan["tma"] else _in_registers)(parts, problem, parts.tiling(**options))


def _lists(module: Module, buffer: Buffer) -> str:
    return f"{ATTENTION}.Lists({module.pointers[buffer]}, {module.extent(*buffer.shape[:3])})"


def _band(problem: Problem) -> int:
    each = sum(load.buffer.nbytes for x in problem.others for load in x.loads) // upper_bound(problem.layers)
    multiple = gcd(problem.layers)
    return next((n for n in range(min(_CACHED_BYTES // max(each, 1), multiple), 1, -1) if multiple % n == 0), 1)


def _block_mask(module: Module) -> str:
    (store,) = module.kernel.stores
    if not isinstance(survey := store.value, BlockMask):
        raise TypeError(f"a region with attention needs an AttentionKernel, not a {type(module.kernel).__name__}")
    parts, (keep,) = Parts(module, survey.space, survey.tile), survey.operands
    arguments = f"{parts.tiling()}, {parts.rule(_BLOCK_MASK_WIDTH, keep)}, {_lists(module, store.buffer)}"
    module.line(f"{ATTENTION}.survey({arguments}, by_row={OWN in keep.free})")
    return module.text(module.kernel.region.rows, module.kernel.plan.pinned()["threads"])


def _in_registers(parts: Parts, problem: Problem, tiling: str) -> str:
    module, plan, target = parts.module, parts.module.kernel.plan.pinned(), parts.module.target
    width = target.access_bytes // problem.dtype.itemsize

    # A thread transposes this many features of a summed matrix at once; more, if every thread still has some.
    across, padded = PADDING // lines_of(problem, target), round_up(problem.region.cols, PADDING)
    vectors = plan["bc"] * padded // (width * plan["warps"] * target.wave)
    if padded % (2 * PADDING) == 0 and 2 * across <= min(vectors, width):
        across *= 2
    sides = zip(problem.own, problem.paired, strict=True)
    pairs = [
        f"({parts.matrix('own', own, width)}, {parts.matrix('other', problem.others[k], width, is_tiled=True)})"
        for own, k in sides
    ]
    summed = [parts.matrix("summed", problem.others[k], across, is_tiled=True) for k in problem.summed]
    # On CDNA, what the scores of a vector share would take a register for each of them. Only loads gain from vectors.
    ahead = problem.rule_loads if target.matrix == "mfma" and problem.can_load_ahead else None
    rule, results = parts.rule(width, problem.keep, problem.weights, problem.gain, ahead), parts.results(problem, width)
    arguments = f"{tiling}, [{', '.join(pairs)}], [{', '.join(summed)}], {rule}, {results}"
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


def _with_tma(parts: Parts, problem: Problem, tiling: str) -> str:
    module, plan, host, sources = parts.module, parts.module.kernel.plan.pinned(), {}, []
    for x, view in zip((*problem.own, *problem.others), problem.views or (), strict=True):
        atom, depth = module.fresh(f"map_{x.row}"), stored_features(x)
        start = f"fx.get_iter({module.pointers[view.buffer]})" + (f" + {view.start}" if view.start else "")
        tensor = f"fx.make_view({start}, fx.make_layout({view.shape}, {view.strides}))"
        tile = (plan["br" if x.row == OWN else "bc"], depth)
        host[atom] = f"blocks.matmul.tma_atom({tensor}, {tile}{'' if view.contiguous else ', contiguous=0'})"
        outer = f", lambda batch, split: {tuple_of([module.index(i) for i in view.outer])}" if view.outer else ""
        sources.append(module.assign(x.row, f"blocks.matmul.Matrices({atom}{outer}), {x.cols}, {depth}"))

    options = {"paired": problem.paired, "summed": problem.summed}
    options |= {name: plan[name] for name in ("stages", "blocks", "pingpong")}
    if tma_bytes(problem, plan["br"], plan["bc"], plan["stages"], resident=2) <= module.target.shared_bytes:
        options["resident"] = 2  # type: ignore[assignment]
    given = [f"{name}={value}" for name, value in options.items()]
    given += [f"tickets={module.pointers[buffer]}" for buffer, _ in module.kernel.scratch]
    own, others = (", ".join(side) for side in (sources[: len(problem.own)], sources[len(problem.own) :]))
    rule, results = parts.rule(2, problem.keep, problem.weights, problem.gain), parts.results(problem, 2)
    module.line(f"{ATTENTION}.Hopper({tiling}, [{own}], [{others}], {', '.join(given)}).run({rule}, {results})")
    threads = _PRODUCER_THREADS + plan["warps"] * module.target.wave
    return module.text(plan["blocks"], threads, blocks_per_unit=1, host=host)
