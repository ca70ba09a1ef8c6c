"""How attention nodes enter a region."""

from __future__ import annotations

from collections.abc import Generator
from typing import NamedTuple

from flydsl import dtypes
from flydsl.graph.ir.core import Function, Node, Value
from flydsl.schedule.fusion.builder import Builder, Building, Coordinates, Request, Unfusable
from flydsl.schedule.ir.guards import Guards
from flydsl.schedule.ir.index import ZERO, Index, recombine, unflatten, variable
from flydsl.schedule.ir.index_values import as_index
from flydsl.schedule.ir.region import IterationSpace
from flydsl.schedule.ir.scalar import BATCH, Apply, Constant, Contraction, Expr, Holds, Prefix, Reduction, in_order
from flydsl.schedule.plans.attention.exprs import FEATURE, HEAD, OTHER, OWN, REPEAT, Score, Space, Statistic, Weighted
from flydsl.sizes import magnitude, upper_bound

PACKED_QUERIES = 64  # with fewer, the heads of a group share tiles


def spaces(value: Value) -> list[IterationSpace]:
    """The second suits a result whose heads are then merged."""
    shape = value.node.results[0].shape
    return [IterationSpace(shape, (0, 1, 2), (3,)), IterationSpace(shape, (0, 2, 1), (3,))][
        : 1 + (min(map(upper_bound, shape[1:3])) > 1)
    ]


class _Places(NamedTuple):
    """Coordinates (batch, head, position) of a query and of a key."""

    space: Space
    query: Coordinates
    key: Coordinates


def _places(node: Node, iteration_space: IterationSpace, by_key: bool) -> _Places:
    (batches, heads, queries, _), (_, key_heads, keys, _) = node.operands[0].shape, node.operands[1].shape
    group, batch, repeats = heads // key_heads, variable(BATCH, batches), 1
    of_query, of_key = (OTHER, OWN) if by_key else (OWN, OTHER)
    key_head = variable(HEAD, key_heads)
    if group > 1 and upper_bound(queries) < PACKED_QUERIES:
        packed = variable(of_query, group * queries)
        head, query, heads, queries = key_head * group + packed // queries, packed % queries, key_heads, group * queries
    elif by_key:
        head, query = key_head * group + variable(REPEAT, group), variable(of_query, queries)
        heads, repeats = key_heads, group
    else:
        head, query = variable(HEAD, heads), variable(of_query, queries)
        key_head = head // group
    places = (batch, head, query), (batch, key_head, variable(of_key, keys))
    rows, others = (keys, queries) if by_key else (queries, keys)
    return _Places(Space(batches, heads, rows, others, repeats, _row(iteration_space, places[by_key])), *places)


def _row(iteration_space: IterationSpace, at: Coordinates) -> Index:
    row = ZERO
    for axis in iteration_space.row_axes:
        row = row * iteration_space.shape[axis] + at[axis]
    return recombine(row)


def _of_sums(node: Node, iteration_space: IterationSpace) -> _Places:
    """For sums of scores. The repeats are the batch entries and heads that one element of the result stands for."""
    (q, k), (batches, heads, queries, keys) = node.operands[:2], node.results[0].shape
    each = q.shape[0] // batches, q.shape[1] // heads
    at, repeats = (variable(BATCH, batches), variable(HEAD, heads), variable(OWN, queries)), each[0] * each[1]
    within = unflatten(variable(REPEAT, repeats), each)
    batch, head = (at[axis] * each[axis] + within[axis] for axis in range(2))
    key = batch, head // (q.shape[1] // k.shape[1]), variable(OTHER, keys)
    return _Places(Space(batches, heads, queries, keys, repeats, _row(iteration_space, at)), (batch, head, at[2]), key)


def build(builder: Builder, value: Value, at: Coordinates, guards: Guards) -> Building:
    node, iteration_space = value.node, builder.space
    if iteration_space not in spaces(value) or tuple(map(recombine, at)) != iteration_space.coordinates[: len(at)]:
        raise Unfusable(f"{value.name} is not read once, element for element, by the kernel's results")
    is_forward = node.op == "attention"
    letter = "o" if is_forward else node.attrs["of"][value.position]
    space, query, key = (
        _of_sums(node, iteration_space) if letter == "s" else _places(node, iteration_space, letter in "kv")
    )

    matrices: dict[str, Expr] = {}
    for name, operand in zip("qkv" if is_forward else "qkvg", node.operands, strict=False):
        matrices[name] = yield operand, (*(key if name in "kv" else query), variable(FEATURE, operand.shape[3])), ()
    pairs = ["qk"] if is_forward or letter == "v" else ["qk", "gv"]
    function: Function = node.attrs["modify" if is_forward else "weigh"]
    scores = [builder.make(Score, dtype=dtypes.float32, position=k) for k in range(1 if is_forward else 2)]
    builder.aliases.update(zip(function.inputs, (*scores, *node.operands[len(matrices) :]), strict=True))
    wanted = (1, 0, *range(3, len(function.outputs))) if is_forward else (0, 1 + value.position)
    keep, weight, *factors = yield from _outputs(function, wanted, (*query, key[2]))

    multiplied = (matrices[name] for pair in pairs for name in (pair[::-1] if letter in "kv" else pair))
    summed = matrices[{"o": "v", "q": "k", "k": "q", "v": "g", "s": "k"}[letter]]
    operands = (_with_guards(builder, keep), weight, summed, *multiplied, *factors)
    if any(isinstance(e, Reduction | Contraction | Prefix) for e in in_order(operands)):
        raise Unfusable(f"an operand of {value.name} has to be complete before attention starts")
    depths = tuple(node.operands[0 if pair == "qk" else 2].shape[3] for pair in pairs)
    options = {"space": space, "node": node, "depths": depths, "gain": node.attrs.get("gain")}
    weighted = builder.make(Weighted, dtype=dtypes.float32, operands=operands, **options)
    if is_forward and value.position:
        return builder.make(Statistic, dtype=dtypes.float32, operands=(weighted,), position=value.position - 1)
    if (scale := node.attrs.get("scale", 1)) != 1:
        constant = builder.make(Constant, dtype=dtypes.float32, value=scale)
        return builder.make(Apply, dtype=dtypes.float32, operands=(weighted, constant), function="mul")
    return weighted


def _outputs(function: Function, positions: tuple[int, ...], at: Coordinates) -> Generator[Request, Expr, list[Expr]]:
    exprs = []
    for position in positions:
        exprs.append((yield function.outputs[position].value, at, ()))
    return exprs


def _with_guards(builder: Builder, keep: Expr) -> Expr:
    """Comparisons of positions as guards, which are exact to analyse and take no 64-bit arithmetic."""
    new: dict[Expr, Expr] = {}
    for e in in_order([keep]):
        if not isinstance(e, Apply):
            continue
        if (guards := _as_guards(e)) and max(map(magnitude, guards[0].bounds)) < 1 << 30:
            new[e] = builder.make(Holds, dtype=dtypes.bool_, indices=guards)
        else:
            operands = tuple(new.get(x, x) for x in e.operands)
            new[e] = builder.make(Apply, dtype=e.dtype, operands=operands, function=e.function)
    return new.get(keep, keep)


def _as_guards(e: Apply) -> tuple[Index, ...] | None:
    if e.function not in ("ge", "gt", "le", "lt", "eq"):
        return None
    a, b = map(as_index, e.operands)
    if a is None or b is None:
        return None
    guards = {"ge": (a - b,), "gt": (a - b - 1,), "le": (b - a,), "lt": (b - a - 1,), "eq": (a - b, b - a)}
    return guards[e.function]
