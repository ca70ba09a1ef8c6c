"""`fg.flash_attention`. Its callbacks are traced on scalars, and then spread over all the scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flydsl import dtypes
from flydsl.errors import ArgumentError, FlyError, TraceError
from flydsl.graph.autodiff import attention_gradient  # noqa: F401  (it adds to the table of gradients)
from flydsl.graph.autodiff.gradients import vjp
from flydsl.graph.ir.attention_nodes import DTYPES, MAX_FEATURES
from flydsl.graph.ir.core import Node, Shape, Value
from flydsl.graph.ir.nodes import VIEWS
from flydsl.graph.ops.attention_dropout import draws, survives
from flydsl.graph.ops.attention_scores import Scores, from_positions, has_custom_rules, log_sum_exp
from flydsl.graph.ops.checks import stretches
from flydsl.graph.ops.creation import full, ones_like, positions
from flydsl.graph.ops.manipulation import broadcast_to, reshape
from flydsl.graph.ops.promotion import as_tensor, astype
from flydsl.graph.passes import attention_recognition  # noqa: F401  (gradients apply it first)
from flydsl.graph.tracing.builder import Graph, graph_of
from flydsl.graph.tracing.tensor import Tensor
from flydsl.sizes import Real, Size, example, same

Callback = Callable[..., Any]

_LARGEST_SCALE = float(np.finfo(np.float32).max)


def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    score_mod: Callback | None = None,
    mask_mod: Callback | None = None,
    *,
    mask: Any = None,
    query_lengths: Any = None,
    key_lengths: Any = None,
    return_lse: bool = False,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = True,
) -> Any:
    """softmax(scale * q kᵀ) v, on (batch, heads, sequence, features), without the scores ever being in memory.

    `score_mod(score, batch, head, query, key)` changes a scaled score, and `mask_mod(batch, head, query, key)` says
    whether it counts; both take scalars. `mask` is a tensor of bools that keep scores, or of floats that are added to
    them. The lengths have an integer for each batch entry. A row with no score gives zeros. With `return_lse`, the
    float32 log-sum-exp of each row is returned too. `dropout` zeroes that share of the weights, by `seed`. Unless it is
    `deterministic`, the gradient of q may be added up with atomics, which is faster.
    """
    graph = graph_of(q, k, v)
    q, k, v = (as_tensor(x, graph, name) for x, name in zip((q, k, v), "qkv", strict=True))
    options = {"mask": mask, "query_lengths": query_lengths, "key_lengths": key_lengths}
    options |= {"dropout": dropout, "seed": seed, "deterministic": deterministic}
    attended = attend(q, k, v, causal, scale, score_mod, mask_mod, **options)
    result = astype(attended[0], q.dtype)
    if not return_lse:
        return result
    return result, log_sum_exp(attended) if attended[1].value.node.op == "attention" else attended[1]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    score_mod: Callback | None = None,
    mask_mod: Callback | None = None,
    *,
    mask: Any = None,
    query_lengths: Any = None,
    key_lengths: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = True,
) -> list[Tensor]:
    """The three results of an attention node, or constants if there are no scores."""
    graph, shape = q.graph, _check_operands(q, k, v)
    factor = _check_options(q, causal, scale, score_mod, mask_mod)
    _check_dropout(dropout, seed)
    mask = None if mask is None else _as_mask(as_tensor(mask, graph, "mask"), shape)
    limits = {
        axis: _as_lengths(as_tensor(lengths, graph, name), name, shape[0])
        for axis, name, lengths in ((2, "query_lengths", query_lengths), (3, "key_lengths", key_lengths))
        if lengths is not None
    }
    if 0 in shape:
        with graph:
            return [full((*shape[:3], v.shape[3]), 0.0), full(shape[:3], -math.inf), full(shape[:3], 0.0)]

    mark = graph.mark()
    with graph:
        product = graph.constant(0, (), dtypes.float32)
        at = [graph.constant(0, (), dtypes.int32) for _ in shape]
        score, pull_back = vjp(lambda x: _score(score_mod, x * factor, at), product)
        (slope,) = pull_back(ones_like(score))
        keep = full((), True) if mask_mod is None else _keep(mask_mod, at)
    traced = graph.nodes_since(mark)

    positional = from_positions(node for node in graph.nodes_since(0) if not _is_primal(graph, node))
    scores = Scores(shape, positional)
    places = [positions(scores.graph, shape, axis) for axis in range(4)]
    spreader = _Spreader(scores, {x.value: y for x, y in zip((product, *at), (scores.product, *places), strict=True)})
    varying = [node for node in traced if spreader.spread(node)]
    score, keep, slope = (spreader.operand(x.value) for x in (score, keep, slope))
    graph.discard(mark, varying)

    if causal:
        keep &= places[2] >= places[3]
    for axis, lengths in limits.items():
        keep &= places[axis] < reshape(scores.inner(lengths.value), (-1, 1, 1, 1))
    if mask is not None and mask.dtype == dtypes.bool_:
        keep &= scores.inner(mask.value)
    elif mask is not None:
        bias = astype(scores.inner(mask.value), dtypes.float32)
        score, keep = score + bias, keep & (bias != -math.inf)
    uncaptured = positional | spreader.known.keys()
    outputs = [score, keep, slope]
    attrs: dict[str, Any] = {"custom_rules": has_custom_rules(graph, varying, lambda x: x not in uncaptured)}
    attrs |= {} if deterministic else {"atomics": True}
    if dropout:
        with graph:
            rows, columns = draws(seed, shape)
        outputs.append(survives(scores.inner(rows.value), scores.inner(columns.value), dropout))
        attrs["scale"] = 1 / (1 - dropout)
    return scores.attend(q, k, v, outputs, **attrs)


def _check_dropout(dropout: Any, seed: Any) -> None:
    if isinstance(dropout, bool) or not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ArgumentError(f"dropout: expected a probability from 0 up to, but not including, 1; got {dropout!r}")
    if dropout and seed is None:
        raise ArgumentError("seed: dropout needs one, an integer or a tensor with one integer")


def _is_primal(graph: Graph, node: Node) -> bool:
    """Whether this is the alias by which `fg.vjp` follows an argument. Even a constant one has to be captured."""
    is_alias = node.op == "reshape" and same(node.results[0].shape, node.operands[0].shape)
    return is_alias and node.results[0].dtype.is_float and node not in graph.custom_calls


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> Shape:
    """Returns the shape of the scores. Of dynamic sizes, it fixes the head sizes and the size of a group of heads."""
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.ndim != 4:
            raise ArgumentError(f"{name}: expected (batch, heads, sequence, features), got shape {x.shape}")
        if x.dtype not in DTYPES:
            raise ArgumentError(f"{name}: attention takes {', '.join(map(str, DTYPES))}, not {x.dtype}")
        if x.dtype != q.dtype:
            raise ArgumentError(f"{name}: its dtype {x.dtype} is not q's, {q.dtype}")
        if x.shape[0] != q.shape[0]:
            raise ArgumentError(f"{name}: its batch of {x.shape[0]} is not q's, {q.shape[0]}")
        if not 1 <= int(x.shape[3]) <= MAX_FEATURES:
            raise ArgumentError(f"{name}: the head size must be from 1 to {MAX_FEATURES}, not {x.shape[3]}")
    if k.shape[3] != q.shape[3]:
        raise ArgumentError(f"k: its head size {k.shape[3]} is not q's, {q.shape[3]}")
    if v.shape[1] != k.shape[1]:
        raise ArgumentError(f"v: it has {v.shape[1]} heads, but k has {k.shape[1]}")
    if v.shape[2] != k.shape[2]:
        raise ArgumentError(f"v: its sequence has {v.shape[2]} positions, but k's has {k.shape[2]}")
    if not k.shape[1] or q.shape[1] != k.shape[1] * (example(q.shape[1]) // example(k.shape[1])):
        raise ArgumentError(f"k: its {k.shape[1]} heads do not divide q's {q.shape[1]} heads into equal groups")
    return (*q.shape[:3], k.shape[2])


def _check_options(q: Tensor, causal: Any, scale: Any, score_mod: Any, mask_mod: Any) -> float | Size | Real:
    """Returns the scale."""
    if not isinstance(causal, bool | np.bool_):
        raise ArgumentError(f"causal: expected True or False, got {causal!r}; give a tensor as mask=")
    for name, callback in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if callback is not None and not callable(callback):
            raise ArgumentError(f"{name}: expected a function, got {callback!r}")
    if scale is None:
        return float(int(q.shape[3]) ** -0.5)
    if isinstance(scale, Size | Real):
        return scale
    is_number = hasattr(scale, "__float__") and not isinstance(scale, Tensor | bool | str) and not np.ndim(scale)
    if not (is_number and abs(float(scale)) <= _LARGEST_SCALE):
        raise ArgumentError(f"scale: expected a finite number, got {scale!r}; a score_mod can multiply by a tensor")
    return float(scale)


def _as_mask(mask: Tensor, shape: Shape) -> Tensor:
    if mask.dtype.is_integer:
        raise ArgumentError(f"mask: expected bools, or floats to add, not {mask.dtype}")
    if mask.ndim > 4 or not all(map(stretches, mask.shape[::-1], shape[::-1])):
        raise ArgumentError(f"mask: shape {mask.shape} does not broadcast to (batch, heads, queries, keys), {shape}")
    return mask


def _as_lengths(lengths: Tensor, name: str, batch: int) -> Tensor:
    if lengths.shape != (batch,) or not lengths.dtype.is_integer:
        raise ArgumentError(f"{name}: expected integers of shape {(batch,)}, got {lengths.dtype} of {lengths.shape}")
    return lengths


def _call(name: str, callback: Callback, *scalars: Tensor) -> Tensor:
    try:
        returned = callback(*scalars)
    except FlyError as error:
        raise TraceError(f"{name} cannot be traced: {error.message}", location=error.location) from error
    except Exception as error:
        raise TraceError(f"{name} cannot be traced: {type(error).__name__}: {error}") from error
    if returned.ndim if isinstance(returned, Tensor) else not isinstance(returned, bool | int | float | np.generic):
        raise TraceError(f"{name} must return one scalar, not {returned!r}")
    return as_tensor(returned, scalars[0].graph, name)


def _score(score_mod: Callback | None, score: Tensor, at: list[Tensor]) -> Tensor:
    changed = score if score_mod is None else _call("score_mod", score_mod, score, *at)
    if changed.dtype == dtypes.bool_:
        raise TraceError("score_mod must return a number, not a bool; pass a condition as mask_mod")
    return astype(changed, dtypes.float32)


def _keep(mask_mod: Callback, at: list[Tensor]) -> Tensor:
    keep = _call("mask_mod", mask_mod, *at)
    if keep.dtype != dtypes.bool_:
        raise TraceError(f"mask_mod must return a bool, not {keep.dtype}")
    return keep


class _Spreader:
    """Copies what a callback did to one score into the nested graph, with the axes of the scores in front."""

    def __init__(self, scores: Scores, known: dict[Value, Tensor]) -> None:
        self.scores, self.known = scores, known

    def operand(self, value: Value) -> Tensor:
        if value in self.known:
            return self.known[value]
        return broadcast_to(self.scores.inner(value), self.scores.shape + value.shape)

    def spread(self, node: Node) -> bool:
        """False if the node is the same for every score, and so stays in the outer graph."""
        if not any(x in self.known for x in node.operands):
            return False
        if node.op not in ("elementwise", "gather", *VIEWS):
            message = f"score_mod and mask_mod can apply elementwise functions and subscripts, but not {node.op}"
            raise TraceError(message, location=node.location)
        graph: Graph = self.scores.graph
        (result,), attrs = node.results, dict(node.attrs)
        shape, operands = self.scores.shape + result.shape, [self.operand(x) for x in node.operands]
        if node.op == "gather" and node.operands[0] in self.known:
            operands[1:1] = [positions(graph, shape, axis) for axis in range(4)]
        elif node.op == "gather":
            operands[0] = self.scores.inner(node.operands[0])
        elif node.op == "transpose":
            attrs["axes"] = (0, 1, 2, 3, *(axis + 4 for axis in attrs["axes"]))
        elif node.op == "slice":
            attrs = {"starts": (0,) * 4 + tuple(attrs["starts"]), "steps": (1,) * 4 + tuple(attrs["steps"])}
        self.known[result] = graph.emit(node.op, operands, shape, result.dtype, **attrs)
        self.known[result].value.node.location = node.location
        return True
