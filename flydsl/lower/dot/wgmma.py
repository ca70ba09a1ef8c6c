"""`MmaTile` on Hopper: the launcher describes each matrix to TMA, and `blocks.matmul.HopperProduct` does the rest."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.lower.dot.parts import MATMUL, Parts
from flydsl.lower.dot.scales import scales_argument
from flydsl.lower.module import Module
from flydsl.lower.spelling import tuple_of, type_name
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.images import WindowLoad
from flydsl.schedule.ir.index import Index, variable
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import ROW, K, Load, M
from flydsl.schedule.plans.dot.problem import Problem
from flydsl.schedule.plans.dot.records import MmaTile
from flydsl.schedule.plans.dot.tma import (
    TmaView,
    input_views,
    operand_view,
    row_start,
    shifted_start,
    store_view,
    stored_vectors,
    window_load,
    window_walk,
)
from flydsl.schedule.plans.dot.wgmma_shape import LOOPED_ROOM, SHORT_STEPS, WARPGROUP, Shape, keeps_totals
from flydsl.sizes import Extent, gcd
from flydsl.targets import Target


class Descriptors:
    """Describes matrices to TMA in the launcher, and returns the names that find them in the kernel."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.host: dict[str, str] = {}  # the argument of `Module.text`

    def matrices(self, hint: str, view: TmaView, function: str, arguments: str) -> str:
        module = self.module
        atom, tensor = (
            module.fresh(f"map_{hint}"),
            tensor_text(module, view.buffer, view.start, view.shape, view.strides),
        )
        self.host[atom] = f"{MATMUL}.{function}({tensor}, {arguments})"
        outer = f", lambda batch, split: {tuple_of([module.index(i) for i in view.outer])}" if view.outer else ""
        if view.inner:
            place = (
                i.substitute(lambda v: variable(ROW, v.extent) if v.name == M else None)
                for i in (*view.outer, *view.inner)
            )
            outer = f", place=lambda batch, row, col: {tuple_of(list(map(module.index, place)))}"
        return module.assign(hint, f"{MATMUL}.Matrices({atom}{outer})")

    def operand(self, hint: str, view: TmaView, tile: tuple[int, int], cluster: int = 1, rounding: str = "") -> str:
        options = ", contiguous=0" * (not view.contiguous) + f", cluster={cluster}" * (cluster > 1)
        return self.matrices(hint, view, "tma_atom", f"{tile}{options}{rounding}")


def expand(module: Module) -> str:
    parts, descriptors = Parts(module), Descriptors(module)
    host, matrices = descriptors.host, descriptors.matrices
    problem, plan = parts.problem, parts.fields
    shape = Shape.of(MmaTile(**plan))
    piece = shape.piece(problem)
    height, width = shape.bm * shape.cluster, shape.bn * shape.sweep
    module.reach(max(problem.batch * (problem.m + height), problem.n + width))

    rounding = ", tf32=True" * (problem.tf32 and problem.is_convolution)  # as cuDNN's kernels do

    def windows(load: WindowLoad) -> str:
        images, atom = load.images, module.fresh("map_a")
        tensor = tensor_text(module, load.buffer, images.start - load.buffer.origin, images.shape, images.strides)
        options = ", contiguous=0" * (load.pixel == K)
        walk = "".join(f", {name}={value}" for name, value in window_walk(images).items())
        host[atom] = f"{MATMUL}.window_atom({tensor}, {(shape.bm, shape.bk)}, {images.depth}{options}{walk}{rounding})"
        return module.assign("a", f"{MATMUL}.TmaWindows({atom}, {parts.windows(load)})")

    operands = []
    for operand in problem.operands:
        if operand is problem.a and (patches := window_load(operand)):
            operands.append(windows(patches))
            continue
        if (view := operand_view(operand)) is None:
            raise TypeError("the wgmma engine was given an operand that TMA cannot read")
        hint, rows, cluster = ("a", shape.bm, 1) if operand is problem.a else ("b", shape.bn, shape.cluster)
        operands.append(descriptors.operand(hint, view, (rows, shape.bk), cluster, rounding))

    def outlet(store: Store) -> str:
        if view := store_view(problem, store):
            return matrices("c", view, "outlet_atom", str(piece or shape.bn))
        if vectors := stored_vectors(problem, store):
            dtype, function = type_name(store.buffer.dtype), parts.store(store, vectors.width, vectors.along)
            woven = f", woven={vectors.woven}" * (vectors.woven > 1)
            return module.assign(
                "c", f'{MATMUL}.Vectors({dtype}, "{vectors.along}", {vectors.width}, {function}{woven})'
            )
        start = shifted_start(problem, store)
        return "None" if start is None else parts.rows(store.buffer, start)

    outlets = list(map(outlet, module.kernel.stores))

    counts = {"groups": shape.groups, "band": plan["group"]}
    counts |= {name: plan[name] for name in ("turns", "cluster", "splits", "sweep")}
    given = [f"{name}={value}" for name, value in counts.items() if value > 1]
    given += [f"resident={shape.resident}"] if shape.resident else []
    given += [f"spans={spans}"] if (spans := shape.spans(problem)) else []
    sizes = f"{module.extent(*problem.extents)}, {parts.tile}"
    arguments = ", ".join([sizes, f"stages={plan['stages']}", f"blocks={plan['blocks']}", *given])
    tiling = module.assign("tiling", f"{MATMUL}.HopperTiling({arguments})")
    _, m, n, _ = problem.extents
    finish = fragments(parts, descriptors, outlets, (gcd(m) % height != 0, gcd(n) % width != 0), module.target)
    factors = f"{operands[0]}, [{', '.join(operands[1:])}]{scales_argument(module)}"
    module.line(f"{MATMUL}.HopperProduct(shared, {tiling}, {factors}).run({finish})")
    threads = WARPGROUP * (1 + shape.consumers)
    return module.text(plan["blocks"], threads, cluster=shape.cluster, blocks_per_unit=1, host=host)


def fragments(
    parts: Parts, descriptors: Descriptors, outlets: Sequence[str], ragged: tuple[bool, bool], target: Target
) -> str:
    """Prints the allocator `shared`, and the epilogue on `wgmma`'s sums, whose name it returns."""
    module, problem, plan = parts.module, parts.problem, parts.fields
    shape = Shape.of(MmaTile(**plan))
    piece = shape.piece(problem)
    epilogue = parts.epilogue(2)

    module.line("shared = fx.SharedAllocator(static=False)")
    _, m, n, _ = problem.extents
    arguments = (
        f"shared, {epilogue}, [{', '.join(outlets)}], shape={module.extent(m, n)}, bn={piece or shape.bn}, "
        f"warps={shape.warps}, is_ragged={ragged}, room={LOOPED_ROOM if piece else shape.room(problem)}, "
        f"buffers={shape.buffers(problem, plan['stages'], target)}, index=Index"
    )
    arguments += ", totals=True" * keeps_totals(problem, MmaTile(**plan))
    arguments += ", tile_totals=True" * bool(problem.region.run)
    views = input_views(problem) if shape.input_stages else {}
    tile = (shape.bm, shape.bn)
    if staged := [
        f"{epilogue}.sources[{number}]: {descriptors.matrices('d', views[load], 'tma_atom', str(tile))}"
        for number, load in enumerate(parts.epilogue_loads)
        if load in views
    ]:
        ring = f"{tile}, stages={shape.input_stages}, warps={shape.warps_m}"
        inlets = module.assign("inlets", f"{MATMUL}.Inlets(shared, {{{', '.join(staged)}}}, {ring})")
        arguments += f", inlets={inlets}"
    if inputs := [parts.rows(load.buffer, start) for load, start in _asked_for(problem, shape) if load not in views]:
        arguments += f", inputs=[{', '.join(inputs)}], early={shape.steps(problem) <= SHORT_STEPS}"
    call = f"LoopedEpilogue({arguments}, pieces={shape.bn // piece})" if piece else f"FragmentEpilogue({arguments})"
    return module.assign("fragments", f"{MATMUL}.{call}")


def tensor_text(
    module: Module, buffer: Buffer, start: Extent, shape: Sequence[Extent], strides: Sequence[Extent]
) -> str:
    """The launcher's text for a view of a buffer."""
    pointer = f"fx.get_iter({module.pointers[buffer]})" + (f" + {start}" if start else "")
    return f"fx.make_view({pointer}, fx.make_layout({shape}, {strides}))"


def _asked_for(problem: Problem, shape: Shape) -> list[tuple[Load, Index]]:
    """The epilogue's inputs that L2 is to fetch early, because a short loop or too few registers cannot hide them."""
    is_hidden = shape.steps(problem) > SHORT_STEPS and shape.input_registers(problem) <= shape.room(problem)
    if shape.splits > 1 or is_hidden:
        return []
    starts = ((load, row_start(problem, load.dtype, load.offset)) for load in problem.plain_inputs)
    return [(load, start) for load, start in starts if start is not None]
