"""Reads an integer or bool tensor that is made from sizes alone as a formula in its own indices.

That proves a mask causal at every size, where evaluating it could only try some.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from flydsl.torch import private
from flydsl.torch.translate.nodes import name_of

INDICES = sympy.symbols("index:8", integer=True, nonnegative=True)

_SAME = ("alias", "clone", "detach", "expand", "unsqueeze", "squeeze", "view", "_unsafe_view", "_to_copy")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{"le": sympy.Le, "lt": sympy.Lt, "ge": sympy.Ge, "gt": sympy.Gt, "eq": sympy.Eq, "ne": sympy.Ne},
    **dict.fromkeys(("bitwise_and", "logical_and"), sympy.And),
    **dict.fromkeys(("bitwise_or", "logical_or"), sympy.Or),
    **dict.fromkeys(("bitwise_not", "logical_not"), sympy.Not),
}
_LOGICAL = (sympy.And, sympy.Or, sympy.Not)


class _UnknownError(Exception):
    pass


def _shape(node: fx.Node) -> list[Any]:
    return [_number(extent) for extent in node.meta["val"].shape]


def _number(x: Any) -> Any:
    x = x.meta["val"] if isinstance(x, fx.Node) else x
    if not isinstance(x, int | torch.SymInt):
        raise _UnknownError
    return private.formula_of(x) if isinstance(x, torch.SymInt) else sympy.Integer(x)


def _at(node: fx.Node, indices: Sequence[Any]) -> Any:
    """The element at those indices, which are ignored along an axis of 1."""
    places = {
        index: 0 if extent == 1 else at for index, extent, at in zip(INDICES, _shape(node), indices, strict=False)
    }
    return _formula(node).xreplace({index: sympy.sympify(at) for index, at in places.items()})


def _operand(x: Any, rank: int) -> Any:
    """Broadcast to `rank` axes."""
    is_tensor = isinstance(x, fx.Node) and isinstance(x.meta["val"], torch.Tensor)
    if not is_tensor:
        return sympy.sympify(x) if isinstance(x, bool) else _number(x)
    return _at(x, INDICES[rank - x.meta["val"].ndim : rank])


def _with_index(axis: int, index: Any, rank: int) -> list[Any]:
    return [index if k == axis % rank else INDICES[k] for k in range(rank)]


def _is_bool(x: Any) -> bool:
    return (
        (x.meta["val"].dtype == torch.bool)
        if isinstance(x, fx.Node) and isinstance(x.meta["val"], torch.Tensor)
        else isinstance(x, bool)
    )


def _viewed(node: fx.Node) -> Any:
    """A view or a copy that moves no element, but for adding, dropping and stretching axes of 1."""
    x, shape = node.args[0], _shape(node)
    if x.meta["val"].dtype != node.meta["val"].dtype:
        raise _UnknownError
    if name_of(node) == "aten.expand":
        return _operand(x, len(shape))
    if [n for n in _shape(x) if n != 1] != [n for n in shape if n != 1]:
        raise _UnknownError
    indices = (index for index, extent in zip(INDICES, shape, strict=False) if extent != 1)
    return _at(x, [0 if extent == 1 else next(indices) for extent in _shape(x)])


def _joined(parts: Sequence[fx.Node], axis: int, rank: int) -> Any:
    """One element before the rest, which fits the formula of those, as in `torch.diff` with `prepend`."""
    if len(parts) != 2 or _shape(parts[0])[axis] != 1:
        raise _UnknownError
    whole = _at(parts[1], _with_index(axis, INDICES[axis % rank] - 1, rank))
    if whole.xreplace({INDICES[axis % rank]: sympy.Integer(0)}) != _at(parts[0], INDICES):
        raise _UnknownError
    return whole


@functools.lru_cache(maxsize=256)
def _formula(node: fx.Node) -> Any:
    value, name, args = node.meta.get("val"), name_of(node).removeprefix("aten."), node.args
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.bool, torch.int32, torch.int64):
        raise _UnknownError
    rank, is_bool = value.ndim, value.dtype == torch.bool
    if rank > len(INDICES) or node.kwargs.get("alpha", 1) != 1:
        raise _UnknownError
    if name in ("full", "full_like", "scalar_tensor"):
        number = _number(args[0 if name == "scalar_tensor" else 1])
        return sympy.Ne(number, 0) if is_bool else number
    if name == "arange":
        start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        return _number(start) + _number(step) * INDICES[0]
    if name in _SAME:
        return _viewed(node)
    if name == "slice":
        complete: list[Any] = [*args, *[None, 0, None, None, 1][len(args) :]]
        _, axis, start, _, step = complete
        if not (first := _number(start or 0)).is_nonnegative:
            raise _UnknownError
        return _at(args[0], _with_index(axis, first + _number(step) * INDICES[axis % rank], rank))
    if name == "cat":
        return _joined(args[0], args[1] if args[1:] else 0, rank)
    if name == "cumsum" and rank and _formula(args[0]) in (sympy.false, sympy.S.Zero):
        return sympy.S.Zero
    if name == "index" and not _formula(args[0]).free_symbols.intersection(INDICES):
        return _formula(args[0])
    if name in _FUNCTIONS and all(_is_bool(x) == (_FUNCTIONS[name] in _LOGICAL) for x in args):
        return _FUNCTIONS[name](*(_operand(x, rank) for x in args))
    raise _UnknownError


def _kept(mask: fx.Node) -> Any:
    """For a mask of floats too, if it is a choice between 0 and -inf."""
    if name_of(mask) != "aten.where":
        return _operand(mask, 4)
    condition, *choices = mask.args
    numbers = [x.args[-1] if name_of(x) in ("aten.scalar_tensor", "aten.full") else None for x in choices]
    if numbers not in ([0, -math.inf], [-math.inf, 0]):
        raise _UnknownError
    return _operand(condition, 4) if numbers[0] == 0 else sympy.Not(_operand(condition, 4))


def is_causal_at_any_size(mask: fx.Node) -> bool | None:
    """True for the causal mask, False for one that hides nothing, and None for any other."""
    try:
        kept = _kept(mask)
    except _UnknownError:
        return None
    finally:
        _formula.cache_clear()
    if isinstance(kept, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
        room = kept.gts - kept.lts - int(isinstance(kept, sympy.Gt | sympy.Lt))
        return True if sympy.expand(room) == INDICES[2] - INDICES[3] else None
    return False if kept is sympy.true else None
