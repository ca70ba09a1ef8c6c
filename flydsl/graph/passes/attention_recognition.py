"""Turns a dot, any elementwise function of its result, and sums along its rows into attention nodes.

Each sum is a second dot, a plain sum or a maximum. One node gives all those that share a softmax. The scores are no
longer rounded to the operands' dtype, and the weights are rounded before they are normalised.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from flydsl import dtypes
from flydsl.graph.autodiff.backward import REWRITES
from flydsl.graph.autodiff.custom_gradients import custom_vjp, stop_gradient
from flydsl.graph.autodiff.gradients import vjp
from flydsl.graph.ir.attention_nodes import DTYPES, MAX_FEATURES, USUAL_FEATURES
from flydsl.graph.ir.core import Function, Node, Shape, Value
from flydsl.graph.ir.nodes import VIEWS, operation
from flydsl.graph.ops import reductions
from flydsl.graph.ops.attention_scores import Scores, copy_node, from_positions, has_custom_rules
from flydsl.graph.ops.creation import full, ones_like
from flydsl.graph.ops.elementwise import exp, isnan, maximum, where
from flydsl.graph.ops.manipulation import broadcast_to, concat, expand_dims, permute_dims, reshape
from flydsl.graph.ops.promotion import astype
from flydsl.graph.passes import score_layouts as layouts
from flydsl.graph.passes.attention_operands import before_widening, repeats_of
from flydsl.graph.passes.score_layouts import BATCH, COLUMNS
from flydsl.graph.passes.score_regions import NoMatchError, ScoreRegion, Users
from flydsl.graph.passes.softmax_forms import Factor, Forms, Power, Row, Shifted
from flydsl.graph.passes.splicing import behind, splice
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import example, is_dynamic, same, upper_bound

_MOST_PASSES = 2  # over the scores; with more, storing them is cheaper
_NARROW_LAYER = 256  # the weights of such layers stay on chip in a chain of dots
_FEW_FEATURES = 8  # of the values of a node that is there for a row's statistics


@dataclass
class _Context:
    """`graph` takes the new nodes.

    Under differentiation, only the nodes `inside` the function are looked into, and `active` values need gradients.
    """

    graph: Graph
    users: Users
    positional: set[Value]
    only_softmax: bool = False
    inside: Container[Node] | None = None
    active: Collection[Value] | None = None

    def takes_float(self, value: Value) -> bool:
        """Whether a function of scores may compute it. That loses any custom gradient on the way."""
        return value not in (self.active or ()) or (
            operation(value.node) in (*VIEWS, "cast") and not self.is_opaque(value.node)
        )

    def is_opaque(self, node: Node) -> bool:
        return (self.inside is not None and node not in self.inside) or node in self.graph.custom_calls


class _Softmax(NamedTuple):
    """The mean of the values by the weights exp(x - shift), whose sum is `total`; and the largest x."""

    mean: Tensor
    shift: Tensor
    total: Tensor
    largest: Tensor
    node: Node


class _Rewrite:
    """Finds what replaces each of the region's sinks."""

    def __init__(self, region: ScoreRegion, context: _Context) -> None:
        self.region, self.context, self.graph = region, context, context.graph
        self.forms = Forms(region, _after(region.sinks, region, context.users), context.is_opaque)
        self.order = BATCH, region.queries, region.keys
        self.dots = [sink for sink in region.sinks if sink.op == "dot"]
        operands, dtype = [region.first.operands[axis - 1] for axis in self.order[1:]], self.dots[0].operands[0].dtype
        self.q, self.k = (before_widening(self.graph, x, dtype, context.is_opaque) for x in operands)
        self.shape, self.key_heads = self._shape()
        others = operands[1], *(x for dot in self.dots for x in dot.operands if x not in region.layouts)
        group = math.gcd(*(repeats_of(x, context.is_opaque) for x in others))
        self.group = group if self.key_heads % group == 0 else 1  # of equal heads
        self.softmaxes: dict[tuple[Value, float, Node | None, float], _Softmax] = {}
        self.nodes: list[Node] = []
        self.maxima: dict[Value, Node] = {}  # the rows' maxima, each with the node that finds it

    def _shape(self) -> tuple[Shape, int]:
        """(batch, heads, queries, keys) as the user's scores suggest it, and the heads of the keys."""
        (layers, rows, _), keys = self.q.shape, self.k.shape[1]
        plain = self.region.layouts[self.region.first.results[0]]
        shapes = [
            x.shape for x, layout in self.region.layouts.items() if layout == plain and same(x.shape[-1:], (keys,))
        ]
        spelled = (shape for shape in reversed(shapes) if self.region.keys == COLUMNS and len(shape) > 1)
        written = max(spelled, key=lambda shape: sum(upper_bound(n) > 1 for n in shape), default=(rows, keys))
        is_grouped = rows % written[-2] == 0 and not is_dynamic(rows // written[-2])
        queries = written[-2] if is_grouped else rows
        batch = written[0] if len(written) > 2 and layers % written[0] == 0 else 1
        return (batch, layers // batch * (rows // queries), queries, keys), layers // batch

    def _values(self, dot: Node) -> Tensor:
        (values,) = (x for x in dot.operands if x not in self.region.layouts)
        return permute_dims(Tensor(self.graph, values), (0, 2, 1))

    def _check(self) -> None:
        """That the engines can run it, and that it pays."""
        region, context, dtype = self.region, self.context, self.q.dtype
        operands = (self.q.value, self.k.value, *(x for dot in self.dots for x in dot.operands))
        is_tf32 = region.first.attrs["tf32"] and dtype == dtypes.float32  # which dots have and attention lacks
        widths = [self.q.shape[2], *(self._values(dot).shape[2] for dot in self.dots)]
        if context.active is not None and is_dynamic(*widths) and max(map(example, widths)) <= USUAL_FEATURES:
            widths = list(map(int, widths))  # the trace is still open, so they can be fixed as in `flash_attention`
        if dtype not in DTYPES or any(x.dtype != dtype or 0 in x.shape for x in operands) or is_dynamic(*widths):
            raise NoMatchError
        is_general = not context.only_softmax
        takes_wide = is_general and dtype.bits == 16 and context.active is None
        if max(widths) > (MAX_FEATURES if takes_wide else USUAL_FEATURES):
            raise NoMatchError
        powers = [self.forms.power(region.scores_of(dot)) for dot in self.dots]
        if not is_general and not (len(powers) == 1 and powers[0] and self._is_plain_softmax(powers[0])):
            raise NoMatchError
        if len(region.sinks) > len(self.dots) and all(powers) and not (is_tf32 and context.active):
            return
        keys = upper_bound(self.shape[3])
        is_narrow_layer = upper_bound(self.q.shape[0]) == 1 and keys <= _NARROW_LAYER
        if keys <= max(widths) or max(widths) > USUAL_FEATURES or is_narrow_layer or is_tf32:
            raise NoMatchError

    def _is_plain_softmax(self, power: Power) -> bool:
        rest = self._normalised(power)
        return bool(rest and not (rest.rows or rest.factors or rest.exponent.extends) and rest.number == 1)

    def run(self) -> dict[Value, Tensor]:
        self._check()
        found = dict(map(self._of_dot, self.dots))
        for sink in (sink for sink in self.region.sinks if sink.op != "dot"):
            x, result = sink.operands[0], sink.results[0]
            rows = self._sum(x) if sink.attrs["combiner"].builtin == "add" else self._maximum(x, result)
            layout = layouts.without(self.region.layouts[x], self.region.keys)
            found[result] = astype(layouts.laid_out(rows, layout, self.order, result.shape), result.dtype)
            if self.context.active is not None and sink.attrs["combiner"].builtin == "maximum":
                # Its gradient needs the scores in memory. In a softmax it cancels, and is never asked for.
                slow = copy_node(self.graph, sink, [Tensor(self.graph, x)])
                found[result] = custom_vjp(lambda _, fast: fast, lambda _, __, g: (g, None))(slow, found[result])
        if len(self.nodes) > _MOST_PASSES:
            raise NoMatchError
        return found

    def _rows(self, row: Row) -> Tensor:
        x = broadcast_to(astype(Tensor(self.graph, row.value), dtypes.float32), row.shape)
        return layouts.in_order(x, row.layout, self.order, self.shape[:3])

    def _shifted(self, rows: Tensor, form: Shifted) -> Tensor:
        return sum((self._rows(row) * number for row, number in form.shifts), rows)

    def _scaled(self, rows: Tensor, power: Power) -> Tensor:
        for row, sign in power.rows:
            rows = rows * self._rows(row) if sign > 0 else rows / self._rows(row)
        return rows * power.number

    def _normalised(self, power: Power) -> Power | None:
        """What is left of it beside a softmax, if it is divided by its own sum."""
        for position, (row, sign) in enumerate(power.rows):
            sink = self.forms.sum_behind(row) if sign < 0 else None
            total = sink and self.forms.power(sink.operands[0])
            if total and total == Power(power.exponent, total.number):
                rows = power.rows[:position] + power.rows[position + 1 :]
                return power._replace(rows=rows, number=power.number / total.number)
        return None

    def _divided_later(self, dot: Node, power: Power) -> tuple[Value, layouts.Layout, Power] | None:
        """The value that is the dot's result over the sum of its weights, with its layout and what else is left."""
        (value,), is_first = dot.results, dot.operands[0] in self.region.layouts
        axes = self.order if is_first else (BATCH, self.region.keys, self.region.queries)
        layout: layouts.Layout | None = tuple(
            mode._replace(axis=axes[mode.axis]) for mode in layouts.layout_of(value.shape)
        )
        while layout is not None and len(users := self.context.users[value]) == 1 and (node := users[0]):
            if operation(node) == "div" and node.operands[0] is value and not value.named:
                row = self.forms.row(node.operands[1], layout, self.region.keys)
                rest = row and self._normalised(power._replace(rows=(*power.rows, (row, -1))))
                return (node.results[0], layout, rest) if rest and len(rest.rows) == len(power.rows) else None
            if not self.forms.passes_on(node):
                break
            if node.op == "transpose":
                layout = layouts.transposed(layout, value.shape, node.attrs["axes"])
            (value,) = node.results
        return None

    def _of_dot(self, dot: Node) -> tuple[Value, Tensor]:
        x, v, (result,) = self.region.scores_of(dot), self._values(dot), dot.results
        power, later = self.forms.power(x), None
        if power is None or len(self.region.sinks) == len(self.dots):
            sums = self._attend(x, None, v)[0]
        else:
            rest = self._normalised(power)
            if rest is None and (later := self._divided_later(dot, power)):
                rest = later[2]
            softmax = self._softmax(power.exponent, v, power.factors, (rest or power).number)
            sums = softmax.mean
            # The softmax of a row of -inf is NaN, and stays so unless a `where` follows it.
            if rest and not (power.selected and self._normalised(power.selected)):
                sums = sums + expand_dims(where(softmax.total == 0, math.nan, -0.0), -1)
            unit = (rest or power)._replace(number=1.0)
            total = self._scaled(ones_like(softmax.total), unit) if rest else self._total(softmax, unit)
            sums = sums * expand_dims(total, -1)
        if later:
            value, layout, _ = later
            return value, astype(layouts.laid_out(sums, layout, self.order, value.shape), value.dtype)
        sums = reshape(sums, (*self.q.shape[:2], v.shape[2]))
        return result, sums if dot.operands[0] is x else permute_dims(sums, (0, 2, 1))

    def _total(self, softmax: _Softmax, power: Power) -> Tensor:
        """The row's sum of the power without its factors. A `where` hides the NaNs of a row of -inf."""
        exponent = self._shifted(softmax.shift, power.exponent)
        if power.selected is None:
            return self._scaled(softmax.total * exp(exponent), power)
        is_empty, inside = softmax.total == 0, power.selected.rows
        total = self._scaled(softmax.total * exp(where(is_empty, 0, exponent)), power._replace(rows=inside))
        return self._scaled(where(is_empty, 0, total), Power(power.exponent, rows=power.rows[len(inside) :]))

    def _sum(self, x: Value) -> Tensor:
        power = self.forms.power(x)
        if power is None or power.is_cut:
            # The terms are rounded like weights, and float16 could overflow.
            if self.q.dtype == dtypes.float16 and self.q.dtype not in (y.dtype for y in (x, *x.node.operands)):
                raise NoMatchError
            return self._attend(x, None, self._ones())[0][..., 0]
        if not power.factors:
            return self._total(self._softmax(power.exponent), power)
        # Weights are scaled by the whole row's maximum, which a factor may remove. What is left could underflow.
        if self.q.dtype == dtypes.float16 or not power.exponent.shifts:
            raise NoMatchError
        softmax = self._softmax(power.exponent, self._ones(), power.factors)
        return softmax.mean[..., 0] * self._total(softmax, power)

    def _maximum(self, x: Value, result: Value) -> Tensor:
        form = self.forms.shifted(x)
        alike = (key[1] for key in self.softmaxes if key[0] is form.core and not form.extends and not key[2])
        scale = next(alike, form.scale)
        softmax = self._softmax(form._replace(scale=scale))
        self.maxima[result] = softmax.node
        return self._shifted(softmax.largest * (form.scale / scale), form)

    def _ones(self) -> Tensor:
        """In memory if they can be, since TMA cannot read a constant."""
        shape = (self.q.shape[0], self.shape[3], _FEW_FEATURES)
        if is_dynamic(shape[1]):
            return full(shape, 1, dtype=self.q.dtype)
        return broadcast_to(self.graph.literal(np.ones(shape[1:], self.q.dtype.numpy)), shape)

    def _softmax(
        self, form: Shifted, v: Tensor | None = None, factors: Sequence[Factor] = (), number: float = 1.0
    ) -> _Softmax:
        """The mean's weights are also multiplied by the `factors` and the `number`."""
        key = form.core, form.scale, form.extends, form.extra_scale if form.extends else 1.0
        if v is None and key in self.softmaxes:
            return self.softmaxes[key]
        mean, shift, total = self._attend(form.core, form.scale, self._ones() if v is None else v, factors)
        self.nodes[-1].attrs |= {"scale": number} if number != 1 else {}
        shift = stop_gradient(shift * self.nodes[-1].attrs["gain"])
        largest = where(isnan(total) & (shift != math.inf), math.nan, shift)
        if form.extends:
            extra = self._extra_columns(form.extends) * form.extra_scale
            largest = maximum(largest, reductions.max(extra, -1))
            common = stop_gradient(largest)
            share = total * exp(shift - common)
            shift, total = common, share + reductions.sum(exp(extra - expand_dims(common, -1)), -1)
            mean = mean * expand_dims(share / total, -1)
        softmax = _Softmax(mean, shift, total, largest, self.nodes[-1])
        self.softmaxes.setdefault(key, softmax)
        return softmax

    def _extra_columns(self, extends: Node) -> Tensor:
        scores, (result,) = self.region.scores_of(extends), extends.results
        shape = (*result.shape[:-1], result.shape[-1] - scores.shape[-1])
        if extends.op == "pad":
            columns = full(shape, extends.attrs["value"])
        else:
            columns = concat([Tensor(self.graph, x) for x in extends.operands if x is not scores], -1)
        *rows, last = self.region.layouts[scores]
        layout = (*rows, last._replace(extent=shape[-1]))
        return astype(layouts.in_order(columns, layout, self.order, (*self.shape[:3], shape[-1])), dtypes.float32)

    def _attend(self, x: Value, scale: float | None, v: Tensor, factors: Sequence[Factor] = ()) -> list[Tensor]:
        """Adds a node whose weights are `x`, or with a `scale` the softmax of that many times `x`."""
        region, context, shape = self.region, self.context, self.shape
        needed = behind([x], region.layouts)
        nodes = [node for node in region.nodes if node.results[0] in needed]
        if any(node.op in ("concat", "pad", "slice") for node in nodes):
            raise NoMatchError
        active = context.active or ()
        scores = Scores(shape, context.positional, context.takes_float, context.inside)

        def function(product: Tensor) -> Tensor:
            score = layouts.in_order(self._replay(scores, product, nodes)[x], region.layouts[x], self.order, shape)
            return astype(score, dtypes.float32) * (scale or 1)

        with scores.graph:
            if context.active is None:  # gradients are taken before graphs are simplified
                score, slope = function(scores.product), full((), math.nan)
            else:
                score, pull_back = vjp(function, scores.product)
                (slope,) = pull_back(ones_like(score))
            parts = [self._factor(scores, factor) for factor in factors]
            outputs = [score, full((), True), slope, *([functools.reduce(_product, parts)] if parts else [])]
        wanted = {value for value in scores.captured if value in active}
        has_rules = has_custom_rules(self.graph, nodes, lambda y: y in active and y not in region.layouts)
        if any(factor.value in active for factor in factors) or (wanted and (scale is None or has_rules)):
            raise NoMatchError
        size = upper_bound(math.prod(shape))
        if scale is None and any(y.dtype.is_float and upper_bound(math.prod(y.shape)) >= size for y in scores.captured):
            raise NoMatchError  # as much is in memory already, and a dot's epilogue reads it faster
        k, v = (reshape(each, (shape[0], self.key_heads, *each.shape[1:])) for each in (self.k, v))
        k, v = (k[:, :: self.group], v[:, :: self.group]) if self.group > 1 else (k, v)
        options = {"softmax": scale is not None, "biases_mask": context.active is not None and not wanted}
        results = scores.attend(reshape(self.q, (*shape[:3], -1)), k, v, outputs, written=True, **options)
        self.nodes.append(results[0].value.node)
        return results

    def _factor(self, scores: Scores, factor: Factor) -> Tensor:
        x = layouts.in_order(scores.inner(factor.value), factor.layout, self.order, self.shape)
        return astype(x, dtypes.float32) if x.dtype.is_float else x if factor.keeps else ~x

    def _replay(self, scores: Scores, product: Tensor, nodes: Sequence[Node]) -> dict[Value, Tensor]:
        """The nodes in the nested graph, in float32 where they had the operands' dtype."""
        (first,), dtype = self.region.first.results, self.q.dtype
        known = {first: layouts.laid_out(product, self.region.layouts[first], self.order, first.shape)}
        for node in nodes:
            (result,), operands = node.results, [known[x] if x in known else scores.inner(x) for x in node.operands]
            operands = [astype(x, dtypes.float32) if x.dtype == dtype else x for x in operands]
            wide = dtypes.float32 if result.dtype == dtype else result.dtype
            known[result] = scores.graph.emit(node.op, operands, result.shape, wide, **node.attrs)
            if call := self.graph.custom_calls.get(node):
                # A user's rule need not be elementwise, or linear in the cotangent.
                is_ours = getattr(call.backward, "__module__", "").startswith("flydsl.graph.ops")
                if not is_ours or not all(x.value in known for x in call.inputs):
                    raise NoMatchError
                inputs = tuple(known[x.value] for x in call.inputs)
                scores.graph.custom_calls[known[result].value.node] = replace(
                    call, inputs=inputs, results=(known[result],)
                )
        return known


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.dtype.is_float or b.dtype.is_float else a & b


def _after(sinks: Sequence[Node], region: ScoreRegion, users: Users) -> set[Value]:
    """The values that follow from the sums and maxima, up to where they meet the scores again."""
    found: set[Value] = set()
    stack = [sink.results[0] for sink in sinks if sink.op != "dot"]
    while stack:
        if (value := stack.pop()) not in found and value not in region.layouts:
            found.add(value)
            stack += [user.results[0] for user in users.get(value, ()) if user and user.op not in ("dot", "attention")]
    return found


def _users(nodes: Sequence[Node], outputs: Iterable[Value]) -> Users:
    """Only those that the outputs need."""
    users: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in outputs})
    for node in reversed(nodes):
        if any(users.get(value) for value in node.results):
            for x in dict.fromkeys(node.operands):
                users[x].append(node)
    return users


def _rewritten(nodes: list[Node], outputs: Sequence[Value], context: _Context) -> list[Node] | None:
    """The nodes in a new order, with those that replace some. None if nothing changes."""
    graph, positions, original = context.graph, {node: k for k, node in enumerate(nodes)}, nodes
    outer, taken = graph.location, set[Node]()
    for first in (node for node in original if node.op == "dot"):
        mark = graph.mark()
        with contextlib.suppress(NoMatchError), graph:
            region = ScoreRegion(first, context.users, positions)
            if first in taken or taken.intersection(region.nodes):
                raise NoMatchError
            graph.location = next(sink for sink in region.sinks if sink.op == "dot").location
            rewrite = _Rewrite(region, context)
            results = {value: x.value for value, x in rewrite.run().items()}
            if (spliced := splice(graph, nodes, graph.nodes_since(mark), results)) is None:
                raise NoMatchError
            nodes, taken = spliced, taken | {*region.nodes, *region.sinks}
            positions = {node: k for k, node in enumerate(nodes)}
            context.users = _users(nodes, outputs)
            for value, node in rewrite.maxima.items():
                node.attrs["exact_max"] = node.attrs.get("exact_max", False) or bool(context.users.get(results[value]))
        graph.discard(mark, graph.nodes_since(mark))
        graph.location = outer
    return None if nodes is original else nodes


def recognise_attention(function: Function, *, only_softmax: bool = False) -> bool:
    """Changes the function in place, leaving dead nodes in it, and says whether it found any attention."""
    outputs = [output.value for output in function.outputs]
    users, positional = _users(function.nodes, outputs), from_positions(function.nodes)
    nodes = _rewritten(function.nodes, outputs, _Context(Graph(), users, positional, only_softmax))
    if nodes:
        function.nodes = nodes
    return bool(nodes)


def _values_in(tree: Any) -> list[Value]:
    if isinstance(tree, dict | tuple | list):
        return [value for item in (tree.values() if isinstance(tree, dict) else tree) for value in _values_in(item)]
    return [tree.value] if isinstance(tree, Tensor) else []


def _before_gradient(graph: Graph, mark: int, primals: Sequence[Value], returned: Any) -> None:
    """The gradient of an attention node stores no scores, and that of the nodes that it replaces would."""
    nodes = graph.nodes_since(mark)
    if sum(node.op == "dot" for node in nodes) < 2:
        return
    active, outputs = {x for x in primals if x.dtype.is_float}, _values_in(returned)
    for node in nodes:
        active.update(x for x in node.results if x.dtype.is_float and not active.isdisjoint(node.operands))
    context = _Context(graph, _users(nodes, outputs), from_positions(nodes), inside=set(nodes), active=active)
    if rewritten := _rewritten(nodes, outputs, context):
        graph.replace_nodes(mark, rewritten)


REWRITES.append(_before_gradient)
