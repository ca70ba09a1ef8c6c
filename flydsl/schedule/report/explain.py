"""The text of `program.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from flydsl.errors import Location
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.schedule.fusion.rewrites import builtin_of
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.kernels import Called, Kernel
from flydsl.schedule.ir.recurrence import Recurrence
from flydsl.schedule.ir.scalar import ROW, Apply, Call, Contraction, OnePass, Prefix, Reduction
from flydsl.schedule.ir.tile_printer import format_tiles
from flydsl.schedule.language.recorded import Origin
from flydsl.schedule.pipeline import Scheduled
from flydsl.schedule.plans.families import family_of, tile_program
from flydsl.schedule.report.lines import format_lines, lines_of
from flydsl.schedule.report.traffic import bytes_moved, least_bytes
from flydsl.targets import Target

LONGEST_OUTLINE = 30


def explain(scheduled: Scheduled, resources: Sequence[str] = ()) -> str:
    """`resources` has a line for each kernel, if they have been compiled."""
    kernels = scheduled.kernels
    moved, least = sum(map(bytes_moved, kernels)), least_bytes(scheduled)
    count = f"{len(kernels)} kernel{'' if len(kernels) == 1 else 's'}"
    lines = [f"{scheduled.function.name} on {scheduled.target}: {count}, {moved:,} B moved (at least {least:,} B)"]
    lines += ["they are the phases of one persistent launch"] * bool(scheduled.persistent)
    combiners = (e.combiner for kernel in kernels for e in kernel.exprs if isinstance(e, Reduction))
    one_pass = (combiner.rewrite for combiner in combiners if isinstance(combiner, OnePass) and combiner.rewrite)
    if rewrites := list(dict.fromkeys([*scheduled.function.rewrites, *one_pass])):
        lines.append(f"rewrites that move a rounding: {', '.join(rewrites)}")

    for group in scheduled.groups:
        origins = lines_of(group)
        for kernel in group.kernels:
            number = kernels.index(kernel)
            rows = [*_describe(kernel), *_fields(kernel, scheduled.target)]
            if kernel is group.main:
                names = [value.name for value in group.members if value.node in scheduled.nodes]
                names += [e.label for e in kernel.exprs if e.label and e.label not in names]
                rows[1:1] = [("stages", ", ".join(dict.fromkeys(names)))] if names else []
                rows += [("not fused", f"{value.name}: {reason}") for value, reason in group.boundaries.items()]
            program = tile_program(kernel, scheduled.target)
            rows[:0] = [("lines", format_lines(origins))] if origins else []
            loops = format_tiles(program).splitlines() if program else []
            rows += [("" if k else "loops", line) for k, line in enumerate(loops[:LONGEST_OUTLINE])]
            rows += [("", f"and {len(loops) - LONGEST_OUTLINE} more lines")] * (len(loops) > LONGEST_OUTLINE)
            if number < len(resources):
                rows.append(("resources", resources[number]))
            why = _pinned(kernel.pinned["plan"]) if "plan" in kernel.pinned else f"chosen: {kernel.reason}"
            lines += ["", f"kernel {number}: {type(kernel.plan).__name__} ({why})"]
            lines += [f"  {title:<10} {text}" for title, text in rows]
    return "\n".join(lines)


def _listed(buffers: Iterable[Buffer]) -> str:
    return ", ".join(f"{buffer.name} {buffer.dtype}{list(buffer.shape)}" for buffer in buffers) or "nothing"


def _operations(kernel: Kernel) -> Iterator[str]:
    for e in kernel.exprs:
        if isinstance(e, Apply):
            yield e.function
        elif isinstance(e, Reduction):
            name = e.combiner.name if isinstance(e.combiner, OnePass) else builtin_of(e) or "reduce"
            yield f"{'column' if e.over == ROW else 'row'} {name}"
        elif isinstance(e, Prefix):
            yield e.combiner.name if isinstance(e.combiner, OnePass) else f"running {e.combiner.builtin or 'combine'}"
        elif isinstance(e, Contraction):
            yield e.family
        elif isinstance(e, Call):
            yield getattr(e.node.attrs.get("function"), "__name__", e.node.op)
    yield from (f"scatter {store.combine or ''}".strip() for store in kernel.stores if store.scatters)


def _counted(counts: Counter[str]) -> str:
    return ", ".join(name if n == 1 else f"{n} {name}" for name, n in counts.items()) or "a copy"


def _describe(kernel: Kernel) -> Iterator[tuple[str, str]]:
    region = kernel.region
    if isinstance(kernel, Called):
        yield "calls", getattr(kernel.node.attrs["function"], "__name__", "a launcher")
    elif isinstance(region, Recurrence):
        yield "space", f"{region.node.attrs['length']} steps"
        counts = Counter(
            operation(node) for node in region.node.attrs["body"].nodes if node.operands and node.op not in VIEWS
        )
        yield "ops", _counted(counts)
    else:
        elements = " + ".join(f"{part.region.cols:,}" for part in kernel.parts or [kernel])
        yield "space", f"{elements} elements" if region.is_elementwise else f"{region.rows:,} rows of {region.cols:,}"
        yield "ops", _counted(Counter(_operations(kernel)))
    yield "reads", _listed(kernel.reads)
    yield "writes", _listed(kernel.writes)
    yield "bytes", f"{bytes_moved(kernel):,}"


def _pinned(location: Location | None) -> str:
    return f"pinned {'by' if isinstance(location, Origin) else 'at'} {location}"


def _fields(kernel: Kernel, target: Target) -> Iterator[tuple[str, str]]:
    pinned, why = dict(kernel.pinned), family_of(kernel.region).explain(kernel, target)
    for alias, names in {"lanes": ("threads", "warps"), "unroll": ("items",)}.items():
        if alias in pinned:
            pinned = dict.fromkeys(names, pinned[alias]) | pinned
    by_origin: dict[str, list[str]] = {}
    for name, value in kernel.plan.pinned().items():
        origin = _pinned(pinned[name]) if name in pinned else f"chosen: {why.get(name, 'the usual value')}"
        by_origin.setdefault(origin, []).append(f"{name}={value}")
    for k, (origin, settings) in enumerate(by_origin.items()):
        yield "" if k else "plan", f"{', '.join(settings)} ({origin})"
