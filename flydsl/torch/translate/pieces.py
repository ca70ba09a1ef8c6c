"""Cuts a long run of operators into pieces, so that a model's layers become equal programs and compile once.

Pieces also bound what is alive: a program holds all its inputs and outputs from its start to its end. A cut goes
before a matrix product that follows a normalisation, whose result has to be stored anyway. A product with few rows
computes its normalisation itself, so there the cut goes before that.
"""

from __future__ import annotations

import re
from collections.abc import Container, Hashable, Iterator, Sequence

import sympy
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.formulas import SYMBOLIC
from flydsl.torch.translate.nodes import is_update, is_view, location_of, name_of, tensors_of
from flydsl.torch.translate.symbols import numbers_of, symbols_of

MOST_PRODUCTS_UNCUT = 10
FEW_ROWS = 16
_CONVERSIONS = {"aten._to_copy", "aten.pow", "aten.mul", "prims.convert_element_type"}
_PRODUCTS = {"aten.mm", "aten.addmm", "aten.convolution", "aten.convolution_backward"}
_MAY_ASSERT = re.compile(r"aten\.(embedding|gather|index|masked_scatter|scatter)|flydsl\.require")
_STATISTICS = {"aten.native_layer_norm", "aten.mean", "aten.sum", "aten.var", "aten.var_mean"}


def cut(run: list[fx.Node], prologues: Container[fx.Node]) -> list[list[fx.Node]]:
    """`prologues`, such as the conversion of a weight, stay with the product that follows them."""
    if sum(name_of(node) in _PRODUCTS for node in run) <= MOST_PRODUCTS_UNCUT:
        return [run]
    pieces: list[list[fx.Node]] = [[]]
    multiplied = normalised = False
    for node in run:
        name = name_of(node)
        if name in _PRODUCTS and normalised:
            previous = pieces[-1]
            end = len(previous)
            while previous[end - 1] in prologues:
                end -= 1
            moved = {*previous[end:], *(_normalisation(previous[:end]) if _has_few_rows(node) else ())}
            pieces[-1:] = [n for n in previous if n not in moved], [n for n in previous if n in moved]
            normalised = False
        multiplied |= name in _PRODUCTS
        normalised |= multiplied and name in _STATISTICS
        pieces[-1].append(node)
    return pieces


def _has_few_rows(product: fx.Node) -> bool:
    result = tensors_of(product)[0]
    return result.ndim == 2 and isinstance(result.shape[0], int) and result.shape[0] <= FEW_ROWS


def _normalisation(piece: Sequence[fx.Node]) -> set[fx.Node]:
    """The last statistic of a piece, what follows from it, and the functions of one tensor that only those need."""
    last = next((node for node in reversed(piece) if name_of(node) in _STATISTICS | _PRODUCTS), None)
    if last is None or name_of(last) in _PRODUCTS:
        return set()
    found, behind = {last}, {}
    for node in piece:  # views are in no piece, and stand for what they view
        behind[node] = set(_sources(node))
        if behind[node] & found:
            found.add(node)
    for node in reversed(piece):
        users = [user for user in piece if node in behind[user]]
        is_unary = len(behind[node]) == 1 and name_of(node) in _CONVERSIONS
        if is_unary and users and found.issuperset(users):
            found.add(node)
    read = found.union(*(behind[node] for node in found))
    return set() if any(is_update(node) and not read.isdisjoint((node, node.args[0])) for node in piece) else found


def _sources(node: fx.Node) -> Iterator[fx.Node]:
    for operand in node.all_input_nodes:
        yield from _sources(operand) if is_view(operand) else [operand]


class _Position(int):
    def __repr__(self) -> str:
        return f"%{int(self)}"


def _symbolic_inputs(piece: fx.Graph) -> Hashable:
    """A dynamic program relies on how its sizes follow from the symbols, but not on the names of those."""
    inputs = piece.find_nodes(op="placeholder")
    names = {symbol: sympy.Symbol(f"n{k}", **symbol.assumptions0) for k, symbol in enumerate(symbols_of(inputs))}
    return tuple(
        (
            *((x.dtype, x.device) for x in tensors_of(node)),
            *(
                private.formula_of(number).xreplace(names) if isinstance(number, SYMBOLIC) else number
                for number in numbers_of(node)
            ),
        )
        for node in (inputs if names else ())
    )


def signature(piece: fx.Graph) -> Hashable:
    """Equal for pieces that compute the same function of their inputs."""
    positions = {node: _Position(position) for position, node in enumerate(piece.nodes)}
    return _symbolic_inputs(piece), tuple(
        (
            node.target,
            "channels_last" in node.meta,
            "from_host" in node.meta,
            bool(_MAY_ASSERT.match(name_of(node))) and location_of(node),  # an assertion names its line
            repr(fx.node.map_arg((node.args, node.kwargs), positions.__getitem__)),
        )
        if node.op != "placeholder"
        else "from_host" in node.meta
        for node in piece.nodes
    )
