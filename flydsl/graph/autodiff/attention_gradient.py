"""The gradient of attention: nodes that compute the weights again, from each row's peak and total."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from flydsl import dtypes
from flydsl.errors import TraceError
from flydsl.graph.autodiff.backward import ADJOINTS, Cotangents
from flydsl.graph.autodiff.custom_gradients import stop_gradient
from flydsl.graph.autodiff.gradients import vjp
from flydsl.graph.autodiff.shared_biases import partial_sums, shared_biases, spread_over_scores
from flydsl.graph.ir.core import Function, Node, Output, Shape, Value
from flydsl.graph.ops import reductions
from flydsl.graph.ops.attention_scores import copy_node, is_causal, is_masked, is_plain, replay
from flydsl.graph.ops.attention_stored import all_products, stored, with_factors
from flydsl.graph.ops.elementwise import apply, clip, exp2, isnan, where
from flydsl.graph.ops.manipulation import expand_dims
from flydsl.graph.ops.promotion import astype
from flydsl.graph.passes.cleanup import simplify_nested
from flydsl.graph.passes.rewriter import constant_of
from flydsl.graph.passes.splicing import behind
from flydsl.graph.tracing.builder import Graph
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import provably_le, same

_LOG2_E = math.log2(math.e)
_SHARED_FEATURES = 128  # above this, one kernel has too few registers for the gradients of both k and v

Choice = Callable[[Sequence[Tensor], Tensor, Tensor, Tensor], Sequence[Tensor]]


class Backward:
    """For an attention `node`, its `results` (mean, peak, total) and the cotangents of the mean and the total."""

    def __init__(
        self, node: Node, graph: Graph, results: Sequence[Tensor], g: Tensor, g_total: Tensor | None = None
    ) -> None:
        self.node, self.graph, self.gain, self.scale = node, graph, node.attrs["gain"], node.attrs.get("scale", 1)
        self.modify: Function = node.attrs["modify"]
        self.q, self.k, self.v, *self.captured = (Tensor(graph, x) for x in node.operands)
        self.g, self.rows = astype(g, self.q.dtype), list[Tensor]()
        if self.gain is not None:
            if node.attrs.get("hides_padding", not node.attrs.get("written")):
                self._hide_padding(results[2])
            self.rows = self._statistics(results, g_total)

    def _hide_padding(self, total: Tensor) -> None:
        # A NaN in a key that counts has already made its rows' totals NaN, and any other must not meet a 0 weight.
        if is_causal(self.modify) and provably_le(self.k.shape[2], self.q.shape[2]):  # nothing is padding
            self.k = where(isnan(self.k), 0, self.k)
        elif is_masked(self.modify):
            self.k = _finite(self.k)
            if self.captured:  # the mask may hide whole queries too
                self.q, self.g = _finite(self.q), where(expand_dims(total == 0, -1), 0, self.g)

    def _statistics(self, results: Sequence[Tensor], g_total: Tensor | None) -> list[Tensor]:
        """What the gradient needs of each query."""
        (mean, row_max, total), dtype = results, self.q.dtype

        def wide(x: Tensor) -> Tensor:
            return astype(astype(x, dtype), dtypes.float32)

        delta = reductions.sum(wide(mean) * wide(self.g), -1)
        if g_total is not None and constant_of(g_total.value) != 0:
            delta = delta - g_total * total
        delta, shift = delta if self.scale == 1 else delta / self.scale, -apply("log2", total)
        # Folding the peak into the shift saves a load for each score, but a huge bias would then swallow the total.
        row_maxima = [where(total == 0, 0, row_max)]
        if is_plain(self.modify) and dtype.bits == 16:
            shift, row_maxima = shift - row_max * (self.gain * _LOG2_E), []
        return [expand_dims(x, -1) for x in (delta, where(total == 0, -math.inf, shift), *row_maxima)]

    def _weights(
        self, score: Tensor, change: Tensor, factors: Sequence[Tensor], rows: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Those of the values, and the cotangent of `gain` * score; both over `scale`. `change` is g·v."""
        if self.gain is None:
            return score, change
        delta, shift, *row_maxima = rows
        weights = exp2(apply("fma", score - row_maxima[0] if row_maxima else score, self.gain * _LOG2_E, shift))
        return with_factors(weights, factors), weights * (with_factors(change, factors) - delta)

    def of_operands(self) -> list[Tensor]:
        """The cotangents of q, k and v, in float32."""
        together = self.k.shape[3] == self.v.shape[3] <= _SHARED_FEATURES
        return [x for letters in (("q", "kv") if together else "qkv") for x in self._sums(letters)]

    def _node(self, letters: str, shapes: Sequence[Shape], choose: Choice) -> list[Tensor]:
        """`choose(inputs of modify, slope, weights, cotangent of gain * score)` gives the weight for each letter."""
        captured = [*self.captured, *self.rows]
        with Graph("weigh") as graph:
            product, change = (graph.input(name, self.modify.inputs[0].shape, dtypes.float32) for name in "sg")
            inputs = [graph.input(f"captured{k}", x.shape, x.dtype) for k, x in enumerate(captured)]
            given = [product, *inputs[: len(self.captured)]]
            score, keep, slope, *factors = replay(self.modify, given)
            weights = self._weights(score, change, factors, inputs[len(self.captured) :])
            for output in (keep, *choose(given, slope, *weights)):
                graph.output(output)
        attrs = {"weigh": simplify_nested(graph.function), "of": letters}
        attrs |= {name: True for name in ("atomics", "written") if self.node.attrs.get(name)}
        attrs |= {"softmax": False} if self.gain is None else {}
        types = [(shape, dtypes.float32) for shape in shapes]
        node = self.graph.emit_node("attention_backward", [self.q, self.k, self.v, self.g, *captured], types, attrs)
        return [Tensor(self.graph, result) for result in node.results]

    def _sums(self, letters: str) -> list[Tensor]:
        steady = constant_of(self.modify.outputs[2].value)

        def choose(inputs: Sequence[Tensor], slope: Tensor, weights: Tensor, of_scores: Tensor) -> list[Tensor]:
            of_products = of_scores * slope if steady is None else of_scores
            return [weights if letter == "v" else of_products for letter in letters]

        sums = self._node(letters, [getattr(self, letter).shape for letter in letters], choose)
        numbers = [self.scale * (1 if steady is None or letter == "v" else steady) for letter in letters]
        return [x if number == 1 else x * number for number, x in zip(numbers, sums, strict=True)]

    def of_captured(self, wanted: Sequence[bool]) -> Sequence[Tensor]:
        """The cotangents of the captured tensors.

        Where one differs between all the batch entries and heads, these have an element for each score on the way.
        """
        if self.node.attrs["custom_rules"]:
            message = (
                "a captured tensor has no gradient if score_mod takes one through a custom gradient, such as relu, "
                "sigmoid or stop_gradient; apply that outside score_mod, or write it with where, exp or tanh"
            )
            raise TraceError(message, location=self.node.location)
        number = (self.gain or 1) * self.scale
        if biases := shared_biases(self.modify, list(itertools.compress(self.modify.inputs[1:], wanted))):
            sums = [self._of_bias(bias, shape, list(biases)) * number for bias, shape in biases.items()]

            def narrowed(*captured: Tensor) -> list[Tensor]:
                return [_narrowed(self.modify, captured, bias, x != 0) for bias, x in zip(biases, sums, strict=True)]

            return vjp(narrowed, *self.captured)[1](sums)
        product, change = all_products(self.q, self.k), all_products(self.g, self.v)
        _, keep, _, *factors = replay(self.modify, [product, *self.captured])
        score, pull_back = vjp(lambda *xs: _kept_score(self.modify, [product, *xs], keep), *self.captured)
        return pull_back(where(keep, self._weights(score, change, factors, self.rows)[1] * number, 0))

    def _of_bias(self, bias: Value, shape: Shape, biases: Sequence[Value]) -> Tensor:
        """The cotangent of a value in `modify`, with the other `biases` held fixed, summed to `shape`."""

        def choose(inputs: Sequence[Tensor], slope: Tensor, weights: Tensor, of_scores: Tensor) -> list[Tensor]:
            values = replay(replace(self.modify, outputs=list(map(Output, biases))), inputs)
            given = dict(zip(biases, values, strict=True))
            return list(vjp(lambda x: replay(self.modify, inputs, given | {bias: x})[0], given[bias])[1](of_scores))

        (sums,) = self._node("s", [partial_sums(shape, self.q.shape[0])], choose)
        return sums if sums.shape == shape else reductions.sum(sums, 0, keepdims=True)


def _narrowed(modify: Function, captured: Sequence[Tensor], bias: Value, keep: Tensor) -> Tensor:
    """The bias in the smaller shape of `keep`, with each step's gradient masked as in `_kept_score`."""
    spread, known = set(spread_over_scores(bias)), dict(zip(modify.inputs[1:], captured, strict=True))
    needed, small = behind([bias], {node.results[0] for node in modify.nodes}), dict[Value, Tensor]()
    for node in (node for node in modify.nodes if node.results[0] in needed and node.op != "input"):
        (result,) = node.results
        known[result] = copy_node(keep.graph, node, [known[x] for x in node.operands])
        if result in spread:
            whole = len(node.operands) if node.op == "broadcast" else node.op == "gather"
            operands = [*(known[x] for x in node.operands[:whole]), *(small[x] for x in node.operands[whole:])]
            x = keep.graph.emit(node.op, operands, keep.shape, result.dtype, **node.attrs)
            small[result] = where(keep, x, stop_gradient(x)) if x.dtype.is_float and node.op != "constant" else x
    return small[bias]


def _finite(x: Tensor) -> Tensor:
    """An infinity stays as large as it can, so that a score of -inf that no mask hides still has no weight."""
    import ml_dtypes  # which is slow to import

    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)
    return where(isnan(x), 0, clip(x, -largest, largest))


def _kept_score(modify: Function, inputs: Sequence[Tensor], keep: Tensor) -> Tensor:
    """The score, with each step's gradient masked, so that a hidden NaN in a derivative reaches no sum over scores."""
    known = dict(zip(modify.inputs, inputs, strict=True))
    for node in modify.nodes:
        (result,) = node.results
        x = known[result] if node.op == "input" else copy_node(keep.graph, node, [known[x] for x in node.operands])
        is_masked_here = x.dtype.is_float and same(x.shape, keep.shape) and node.op != "constant"
        known[result] = where(keep, x, stop_gradient(x)) if is_masked_here else x
    return known[modify.outputs[0].value]


def _adjoint(
    node: Node, operands: list[Tensor], results: list[Tensor], cotangents: list[Tensor], wanted: list[bool]
) -> Cotangents:
    # The peak cancels in the log-sum-exp, which is its only use, so it counts as a constant.
    backward = Backward(node, results[0].graph, results, cotangents[0], *cotangents[2:])
    return [*backward.of_operands(), *(backward.of_captured(wanted[3:]) if any(wanted[3:]) else ())]


def _second_order(
    node: Node, operands: list[Tensor], results: list[Tensor], cotangents: list[Tensor], wanted: list[bool]
) -> Cotangents:
    if not node.attrs.get("written"):
        message = "flash_attention has no second derivative; write it with dots for that"
        raise TraceError(message, location=node.location)
    return vjp(lambda *xs: stored(node, xs), *operands)[1](cotangents)


ADJOINTS.update(attention=_adjoint, attention_backward=_second_order)
