"""`FlashAttention` whose warps share the keys."""

from __future__ import annotations

from flydsl.lower.attention.parts import ATTENTION, Parts
from flydsl.lower.module import Module
from flydsl.lower.spelling import type_name
from flydsl.schedule.ir.index import variable
from flydsl.schedule.plans.attention.few_queries import result_width
from flydsl.schedule.plans.attention.problem import Problem, rows_in_memory
from flydsl.sizes import is_dynamic

_VECTOR = 8


def expand(module: Module) -> str:
    problem, plan = Problem.of(module.kernel.region), module.kernel.plan.pinned()
    threads = plan["warps"] * module.target.wave
    parts = Parts(module, problem.space, (plan["br"], plan["bc"]), plan["splits"] * plan["warps"])
    module.waits_itself = True
    module.prefetch_small_inputs()
    tiling, cached = parts.tiling(), []
    matrices = [parts.matrix(hint, x, _VECTOR) for hint, x in zip("qkv", (*problem.own, *problem.others), strict=True)]
    for x in problem.others:
        memory = rows_in_memory(x, plan["bc"])
        if memory and memory.buffer.role != "temporary" and not is_dynamic(memory.strides[0]):
            start = module.index(memory.start.substitute(lambda v: variable(f"at.{v.name}", v.extent)))
            rows = f"lambda at: {module.pointers[memory.buffer]} + ({start}), {memory.strides[0]}"
            cached.append(f"({ATTENTION}.Memory({rows}), {x.cols})")
    rule = parts.rule(2, problem.keep, problem)
    results = parts.results(problem, result_width(problem, threads))
    options = f"dtype={type_name(problem.dtype)}, warps={plan['warps']}, ready=fx.wait_for_dependencies"
    options += f", prefetch=[{', '.join(cached)}]" * bool(cached)
    module.line(f"{ATTENTION}.few_queries({tiling}, ({', '.join(matrices)}), {rule}, {results}, {options})")
    is_light = threads <= 256 and problem.region.cols * plan["br"] <= 1024
    return module.text(
        problem.layers * plan["splits"], threads, cluster=plan["splits"], blocks_per_unit=2 if is_light else 1
    )
