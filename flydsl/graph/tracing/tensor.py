"""The traced tensor. Its operators and methods are the functions of `flydsl.graph`."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from flydsl.dtypes import DType
from flydsl.errors import ArgumentError, TraceError
from flydsl.graph.ir.core import Shape, Value
from flydsl.sizes import Extent

if TYPE_CHECKING:
    from flydsl.graph.tracing.builder import Graph

# These functions are written with `Tensor`, so they come later: `ops/methods.py` puts them here by name.
OPERATIONS: dict[str, Callable[..., Tensor]] = {}


API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")  # of the array API standard
DEVICE = "traced"  # a program runs wherever its arguments are, so a graph knows only this one


def check_device(device: Any) -> None:
    if device is not None and device != DEVICE:
        raise ArgumentError(f"device: a graph runs where its arguments are; pass None or x.device, not {device!r}")


def _method(name: str) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: OPERATIONS[name](*args, **kwargs)


def _operators(name: str) -> tuple[Callable[[Any, Any], Tensor], Callable[[Any, Any], Tensor]]:
    return _method(name), lambda self, other: OPERATIONS[name](other, self)


def _unpacked(values: tuple[Any, ...]) -> Any:
    """Methods take `(2, 3)` as one argument or as two."""
    return values[0] if len(values) == 1 else values


class Tensor:
    """A value of a graph: it has a shape and a dtype, but no data. It cannot be changed in place."""

    __slots__ = ("graph", "value")
    __array_ufunc__ = None  # so that NumPy leaves `array + tensor` to us

    def __init__(self, graph: Graph, value: Value) -> None:
        self.graph = graph
        self.value = value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        return DEVICE

    def to_device(self, device: Any, *, stream: Any = None) -> Tensor:
        check_device(device)
        return self

    @property
    def T(self) -> Tensor:
        return OPERATIONS["permute_dims"](self, range(self.ndim - 1, -1, -1))

    @property
    def mT(self) -> Tensor:
        return OPERATIONS["matrix_transpose"](self)

    @property
    def at(self) -> At:
        """`x.at[key].set(updates)`, `.add`, `.max` and `.min` give an updated copy."""
        return At(self)

    def named(self, name: str) -> Tensor:
        """Gives this value the name by which schedules and `explain()` know it."""
        return self.graph.give_name(self, name)

    def to(self, dtype: Any) -> Tensor:
        return OPERATIONS["astype"](self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        return OPERATIONS["reshape"](self, _unpacked(shape))

    def permute(self, *axes: Any) -> Tensor:
        return OPERATIONS["permute_dims"](self, _unpacked(axes))

    astype = to
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__ = _method("less")
    __le__ = _method("less_equal")
    __gt__ = _method("greater")
    __ge__ = _method("greater_equal")
    __eq__ = _method("equal")  # type: ignore[assignment]
    __ne__ = _method("not_equal")  # type: ignore[assignment]
    __neg__ = _method("negative")
    __pos__ = _method("positive")
    __abs__ = _method("abs")
    __invert__ = _method("bitwise_invert")
    __hash__ = object.__hash__

    def __getitem__(self, key: Any) -> Tensor:
        return OPERATIONS["subscript"](self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError("a traced tensor cannot be changed in place; use x = x.at[key].set(value)")

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TraceError(f"{self!r} has no data while tracing, so Python cannot branch on it; use fg.where, & and |")

    def _refuse_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(f"{self!r} has no data while tracing; use fg functions on it, or return it")

    __array__ = __complex__ = __float__ = __int__ = __index__ = item = _refuse_data

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(f"api_version: expected one of {', '.join(API_VERSIONS)}, got {api_version!r}")
        return sys.modules["flydsl.graph"]

    def __repr__(self) -> str:
        name = f"{self.value.name}: " if self.value.name else ""
        return f"Tensor({name}{self.dtype}{list(self.shape)})"


class At:
    """`x.at[key].set(updates)` and its kin are `fg.scatter`, and `x.at[key].get()` is `x[key]` with a `mode`."""

    def __init__(self, tensor: Tensor, key: Any = ...) -> None:
        self._tensor, self._key = tensor, key

    def __getitem__(self, key: Any) -> At:
        return At(self._tensor, key)

    def get(self, *, mode: str = "raise", fill_value: Any = None) -> Tensor:
        return OPERATIONS["subscript"](self._tensor, self._key, mode, fill_value)

    def set(self, updates: Any, *, repeatable: bool = False, mode: str = "raise") -> Tensor:
        return self._scatter(updates, repeatable=repeatable, mode=mode)

    def add(self, updates: Any, *, repeatable: bool = False, mode: str = "raise") -> Tensor:
        return self._scatter(updates, combine="add", repeatable=repeatable, mode=mode)

    def max(self, updates: Any, *, mode: str = "raise") -> Tensor:
        return self._scatter(updates, combine="maximum", mode=mode)

    def min(self, updates: Any, *, mode: str = "raise") -> Tensor:
        return self._scatter(updates, combine="minimum", mode=mode)

    def _scatter(self, updates: Any, **options: Any) -> Tensor:
        return OPERATIONS["scatter"](self._tensor, self._key, updates, **options)
