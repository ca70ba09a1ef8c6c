"""Picks the values that may get a place in memory, and gives each its buffer. Fusion then removes most of them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from flydsl.graph.ir.core import Function, Node, Value
from flydsl.graph.ir.nodes import operation
from flydsl.graph.passes.channel_order import is_row_major
from flydsl.schedule.fusion.builder import BufferView
from flydsl.schedule.fusion.copies import Copier
from flydsl.schedule.fusion.inlining import (
    between_dots_and_windows,
    filters_of,
    index_arithmetic,
    inside_windows,
    standing_for,
)
from flydsl.schedule.fusion.memory_order import MemoryOrder, is_convolution, strides_behind
from flydsl.schedule.fusion.per_channel import per_channel_work, size_of
from flydsl.schedule.ir.buffers import ALLOCATION_ALIGNMENT, Buffer, dense, row_major, slowest_first
from flydsl.schedule.ir.region import IterationSpace
from flydsl.schedule.plans.families import ATTENTION_OPS, attention_builder
from flydsl.schedule.plans.grouped import exprs as grouped
from flydsl.sizes import upper_bound

MAX_STAGE_NODES = 128
MAX_RESHAPES = 3  # between two stages; each can multiply the size of an index expression
CACHE_LINE_BYTES, LONG_LINE_BYTES = 128, 2048  # a dot's operand is padded only where that adds little

DOTS = ("dot", "grouped_dot", "scaled_dot")
# Of several anchors in one kernel, the first in this order gives the iteration space.
ANCHORS = (*ATTENTION_OPS, *DOTS, "sorted", "smallest", "scan", "reduce", "scatter", "loop", "kernel_call")
_COMPUTED = ("elementwise", "transpose", "iterate", "custom", *ANCHORS[:-1])
_ACCUMULATING = (*ATTENTION_OPS, *DOTS, "scan", "reduce")
_GIVEN = ("input", "literal")
_VIEWS = ("reshape", "transpose", "broadcast", "slice")
_FREE = ("constant", "size", "iota", "im2col", *_VIEWS)  # never worth a place in memory

Path = tuple[Node, ...]  # the index-changing nodes between a stage and a value


@dataclass
class Stages:
    """`values` are the stages in the graph's order. `views` holds them and the inputs."""

    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    views: dict[Value, BufferView] = field(default_factory=dict)
    strides: dict[Value, tuple[int, ...]] = field(default_factory=dict)  # of the memory behind every value
    handed: dict[Node, list[Value]] = field(default_factory=dict)  # what a scatter or a launcher takes in memory
    narrowed: set[Value] = field(default_factory=set)  # not to be recomputed by their readers, such as an anchor's cast
    convolved: dict[Value, list[Value]] = field(default_factory=dict)  # what each convolution's dot reads from memory
    per_channel: set[Value] = field(default_factory=set)  # vectors that no kernel over their images may compute

    def spaces(self, value: Value, stored: Sequence[Value] = ()) -> list[IterationSpace]:
        """The iteration spaces in which a stage can run alone, their axes in the order of the memory that it walks."""
        node = value.node
        if node.op in ATTENTION_OPS:
            return attention_builder().spaces(value)
        if node.op == "dot":
            return [IterationSpace(value.shape, (0, 1), (2,)), IterationSpace(value.shape, (0, 2), (1,))]
        if node.op == "grouped_dot":
            return grouped.spaces(value, stored)
        if node.op == "scaled_dot":
            return [IterationSpace((1, *value.shape), (0, 1), (2,))]
        if node.op in ("sorted", "smallest"):
            return [IterationSpace(node.operands[0].shape, (0,), (1,))]
        if node.op not in ("reduce", "scan", "scatter"):
            return [IterationSpace(value.shape, (), slowest_first(self.views[value].strides))]
        walked = node.operands[node.op == "scatter"]
        order = slowest_first(self.strides[walked])
        if node.op == "scatter":
            return [IterationSpace(walked.shape, (), order)]
        axes = (node.attrs["axis"],) if node.op == "scan" else node.attrs["axes"]
        along = tuple(axis for axis in order if axis in axes) if node.attrs["combiner"].commutative else axes
        return [IterationSpace(walked.shape, tuple(axis for axis in order if axis not in axes), tuple(along))]


def is_anchor(value: Value) -> bool:
    """Whether the value shapes its kernel, so that it cannot be recomputed wherever it is wanted."""
    return value.node.op in ANCHORS


def find_stages(function: Function, required: Collection[Value], inlined: Collection[Value]) -> Stages:
    """`required` values become stages whatever they cost, and `inlined` ones only if they are anchors."""
    stages = Stages()
    for node in function.nodes:
        if node.op in _GIVEN:
            stages.views[node.results[0]] = _given_view(node.results[0])
    stages.inputs = [stages.views.setdefault(value, _given_view(value)).buffer for value in function.inputs]
    copy = Copier(function, required)
    copies = _place_outputs(function, required, stages, copy)
    nodes = [each for node in function.nodes for each in (*_hand_over(node, stages, copy), node)] + copies

    stages.narrowed = {value for value in _narrowing_casts(nodes, stages.views) if value not in inlined}
    stages.narrowed.update(node.results[0] for node in nodes if node.op == "elementwise" and "chunk" in node.attrs)
    orders = MemoryOrder(nodes, dict(stages.views), inlined)
    stages.convolved = orders.operands
    vectors = [(images, vector) for images, vector in per_channel_work(nodes) if vector not in inlined]
    stages.narrowed.update(vector for _, vector in vectors if orders.operands)
    given = {*required, *stages.views, *stages.narrowed, *orders.wanted}
    inside = inside_windows(nodes)
    filters = {value for value in filters_of(nodes, inside) if value not in inlined}
    given |= filters | between_dots_and_windows(nodes, inside).difference(inlined)
    unwanted = inside | index_arithmetic(nodes) | standing_for(nodes, inlined)
    chosen = _choose(nodes, set(given), unwanted, stages.handed)
    if inlined:  # what an inlined value is made of is inlined with it, unless it would be a stage in any case
        chosen &= _choose(nodes, given | set(inlined), unwanted, stages.handed)
    multiplied = _multiplied(nodes)
    for node in nodes:
        for value in node.results:
            if value in chosen and value not in stages.views:
                order, wanted = orders.of(value, stages.strides), value not in orders.wanted and multiplied.get(value)
                order = _channels_last(value) if value in filters else order
                stages.views[value] = _for_dots(value, order, wanted) if wanted else _temporary(value, order)
            view = stages.views.get(value)
            stages.strides[value] = view.strides if view else strides_behind(value, stages.strides)
            if value in chosen and node.op not in _GIVEN and 0 not in value.shape:
                stages.values.append(value)
    stages.per_channel = {vector for images, vector in vectors if vector in chosen and stages.strides[images][1] == 1}
    stages.narrowed |= stages.per_channel
    return stages


def _narrowing_casts(nodes: Sequence[Node], stored: Collection[Value]) -> Iterator[Value]:
    """Those that are an accumulator's only use. Moved into their readers, they would leave it to be stored wide."""
    uses = Counter(operand for node in nodes for operand in node.operands)
    wide: dict[Value, bool] = {}  # whether it comes from a convolution, whose kernel can also crop it
    for node in nodes:
        varying = [x for x in node.operands if x.node.op not in ("constant", "broadcast")]
        only_use = len(varying) == 1 and varying[0] in wide
        follows = node.op in ("reshape", "transpose") or operation(node) in ("mul", "add")  # a scale or a bias
        convolved = wide[varying[0]] if only_use and node.op not in _ACCUMULATING else is_convolution(node.results[0])
        if node.op in _ACCUMULATING or (only_use and (follows or (node.op == "slice" and convolved))):
            wide |= {value: convolved for value in node.results if uses[value] == 1 and value not in stored}
        elif only_use and operation(node) == "cast" and node.results[0].dtype.bits < node.operands[0].dtype.bits:
            yield node.results[0]


def _channels_last(filter: Value) -> tuple[int, ...]:
    channels = next(axis for axis, extent in enumerate(filter.shape) if extent != 1)
    return (*range(channels + 1, len(filter.shape)), *range(channels + 1))


def _temporary(value: Value, order: Sequence[int]) -> BufferView:
    strides = dense(value.shape, order)
    return BufferView(Buffer(value.name, "temporary", value.dtype, value.shape, strides), strides)


def _multiplied(nodes: Sequence[Node]) -> dict[Value, tuple[int, ...]]:
    """The values that dots read, each with the order of its axes in which the reshape on the way moves nothing."""
    found: dict[Value, tuple[int, ...]] = {}
    for value in (operand for node in nodes if node.op in DOTS for operand in node.operands[:2]):
        order = tuple(range(len(value.shape)))
        while value.node.op in ("reshape", "transpose"):
            found.setdefault(value, order)
            node, (value,) = value.node, value.node.operands
            order = tuple(node.attrs["axes"] if node.op == "transpose" else range(len(value.shape)))
        found.setdefault(value, order)
    return found


def _for_dots(value: Value, natural: Sequence[int], wanted: Sequence[int]) -> BufferView:
    """A temporary that is a matrix of aligned lines, if its producer can keep its own fastest axis."""
    order, size = wanted if wanted[-1] == natural[-1] else natural, value.dtype.itemsize
    padded, line = list(value.shape), value.shape[order[-1]] * size
    if (
        line % ALLOCATION_ALIGNMENT
        and upper_bound(line) >= LONG_LINE_BYTES
        and size_of(value) * size > upper_bound(line)
    ):
        padded[order[-1]] += -line % CACHE_LINE_BYTES // size
    strides = dense(padded, order)
    return BufferView(Buffer(value.name, "temporary", value.dtype, value.shape, strides), strides)


def _hand_over(node: Node, stages: Stages, copy: Copier) -> list[Node]:
    """Settles the memory that a scatter starts from, or that a launcher gets. Returns the copies that this takes."""
    handed = []
    if node.op == "scatter":
        (result,) = node.results
        final = stages.views.setdefault(result, _temporary(result, range(len(result.shape))))
        handed.append(copy(node.operands[0]))
        stages.views[handed[0]] = BufferView(replace(final.buffer, role="temporary"), final.strides)
    elif node.op == "kernel_call":
        for value in node.results:
            stages.views.setdefault(value, _temporary(value, range(len(value.shape))))
        for value in node.operands:
            view = stages.views.get(value)
            plain = view and view.buffer.shape == value.shape and is_row_major(value.shape, view.strides)
            if view and not (plain and view.buffer.alignment >= ALLOCATION_ALIGNMENT):
                value = copy(value)
            stages.views.setdefault(value, _temporary(value, range(len(value.shape))))
            handed.append(value)
    else:
        return []
    stages.handed[node] = handed
    return [value.node for value in handed if value not in node.operands]


def _given_view(value: Value) -> BufferView:
    attrs = value.node.attrs
    if value.node.op == "input":
        buffer = Buffer(value.name, "input", value.dtype, value.shape, tuple(attrs["strides"]), attrs["alignment"])
    else:
        buffer = Buffer(value.name, "literal", value.dtype, value.shape, row_major(value.shape), data=attrs["array"])
    return BufferView(buffer, buffer.strides)


def _place_outputs(function: Function, required: Collection[Value], stages: Stages, copy: Copier) -> list[Node]:
    """Gives each output a buffer. Returns the copies that inputs and repeated values need to become outputs."""
    copies = []
    # A value with a second place is a stage whatever a schedule asks, so asking for it must change nothing.
    places = Counter(output.value for output in function.outputs)
    places.update(value for node in function.nodes if node.op == "kernel_call" for value in node.operands)
    for output in function.outputs:
        value = output.value
        # The result may have to wait in a temporary, and those cannot have negative strides.
        if output.into is None or stages.views[output.into].buffer.origin:
            strides = row_major(value.shape) if output.strides is None else tuple(output.strides)
            buffer = Buffer(value.name, "output", value.dtype, value.shape, strides)
        else:
            buffer = replace(stages.views[output.into].buffer, name=value.name, role="output")
        stages.outputs.append(buffer)
        strides = buffer.strides
        plain = is_row_major(value.shape, strides)
        if plain and value.node.op == "reshape" and (value not in required or places[value] > 1):
            (base,) = value.node.operands
            if base not in stages.views and (
                base.node.op in _COMPUTED or (base.node.attrs.get("flat") and buffer.alignment >= ALLOCATION_ALIGNMENT)
            ):
                value, strides = base, row_major(base.shape)
        aligned = plain and buffer.alignment >= ALLOCATION_ALIGNMENT
        if value in stages.views or (value.node.op == "kernel_call" and not aligned):
            value = copy(value)
            copies.append(value.node)
        stages.views[value] = BufferView(buffer, strides)
    return copies


def _choose(
    nodes: list[Node], chosen: set[Value], inlined: Collection[Value], handed: dict[Node, list[Value]]
) -> set[Value]:
    """Adds anchors, values that would be computed more than once, and cuts that keep each stage small."""
    uses: dict[Value, dict[tuple[Value, Path], None]] = defaultdict(dict)
    expanded: set[Value] = set()
    sizes: Counter[Value] = Counter()
    for node in reversed(nodes):
        for value in node.results:
            mine = list(uses.pop(value, ()))
            if not mine and value not in chosen:
                continue
            repeated = len(mine) > 1 or value in expanded
            deep = any(sum(n.op == "reshape" for n in path) >= MAX_RESHAPES for _, path in mine)
            crowded = any(sizes[stage] >= MAX_STAGE_NODES for stage, _ in mine)
            worthwhile = (node.op not in _FREE and (repeated or crowded)) or (node.op == "reshape" and deep)
            if is_anchor(value) or (worthwhile and value not in inlined):
                chosen.add(value)
            if value in chosen:
                mine, repeated = [(value, ())], False
            sizes[mine[0][0]] += max(1, len(node.operands) - 2)
            grows = node.op in ("broadcast", "gather") and size_of(value) > size_of(node.operands[0])
            for position, operand in enumerate(node.operands):
                if node in handed and position < len(handed[node]):
                    continue
                direct = node.op in ("elementwise", "iterate", "custom", "scan", "sorted") or (
                    node.op == "gather" and position > 0
                )
                # Two uses are enough to know that a value is shared.
                uses[operand].update(dict.fromkeys((s, path if direct else (*path, node)) for s, path in mine[:2]))
                if (grows and position == 0) or node.op in (*DOTS, *ATTENTION_OPS) or (repeated and node.op in _VIEWS):
                    expanded.add(operand)
    return chosen
