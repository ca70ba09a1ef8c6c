"""Which arguments a dynamic program takes, and the values that they give its symbols."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from flydsl.abi import TensorSpec
from flydsl.errors import ArgumentError
from flydsl.sizes.queries import at, lower_bound, same, symbols_in, upper_bound
from flydsl.sizes.size import Size

if TYPE_CHECKING:
    from flydsl.sizes.domain import Domain, Guard


ALIGNED, ALIGNED_FROM = 16, 1024


def is_aligned(extent: int) -> bool:
    return extent >= ALIGNED_FROM and extent % ALIGNED == 0


class Source(NamedTuple):
    """An extent or a stride that is `multiple * symbol + offset`."""

    position: int
    field: str
    axis: int
    size: Size
    multiple: int
    offset: int


class Signature:
    """It keeps the guards that the domain has now. Later compilations in that domain do not narrow it."""

    def __init__(self, domain: Domain, inputs: Mapping[str, TensorSpec]) -> None:
        self.domain, self.names, self.specs = domain, list(inputs), list(inputs.values())
        used = symbols_in(extent for spec in self.specs for extent in (*spec.shape, *spec.strides))
        self.symbols = {name: symbol for name, symbol in domain.symbols.items() if name in used}
        self.guards = [guard for guard in domain.guards.values() if guard.size.names <= used]
        self.example = {name: symbol.example for name, symbol in self.symbols.items()}
        self.sources = {name: self._source(name) for name in self.symbols}

    def _source(self, name: str) -> Source:
        for field in ("shape", "strides"):
            for position, spec in enumerate(self.specs):
                for axis, size in enumerate(getattr(spec, field)):
                    if isinstance(size, Size) and size.names == {name}:
                        offset, multiple = size.at({name: 0}), size.at({name: 1}) - size.at({name: 0})
                        if multiple and same(size, self.symbols[name] * multiple + offset):
                            return Source(position, field, axis, size, multiple, offset)
        raise ArgumentError(f"no extent or stride of an input gives the size {name}")

    def solve(self, given: Sequence[TensorSpec]) -> dict[str, int] | str:
        """The symbols' values, or why the shapes do not fit. Strides are left for the caller to compare."""
        for name, spec, actual in zip(self.names, self.specs, given, strict=True):
            if len(actual.shape) != len(spec.shape):
                return f"{name}: has the shape {actual.shape}, but the program takes {spec.shape}"
        values = {}
        for name, source in self.sources.items():
            number = getattr(given[source.position], source.field)[source.axis]
            low, high = self.symbols[name].bounds
            values[name] = min(max((number - source.offset) // source.multiple, low), high)
        for name, spec, actual in zip(self.names, self.specs, given, strict=True):
            if at(spec.shape, values) != actual.shape:
                where = "".join(f"; {line}" for line in self.describe(symbols_in(spec.shape)))
                return f"{name}: has the shape {actual.shape}, but the program takes {spec.shape}{where}"
        for guard in self.guards:
            if not guard.holds(values):
                where = "; ".join(self.describe(guard.size.names))
                return f"these shapes break the program's assumption {_explained(guard)}, where {where}"
        return values

    def is_outdone(self, values: Mapping[str, int]) -> bool:
        """Whether these sizes are aligned in a way that deserves a program of its own."""
        return any(map(is_aligned, at(self.domain.unaligned, values)))

    def describe(self, names: Iterable[str]) -> list[str]:
        lines = []
        for name in sorted(names):
            position, field, axis, size, _, _ = self.sources[name]
            lines.append(
                f"{self.names[position]}.{field}[{axis}] is {size}, from {lower_bound(size):,} to {upper_bound(size):,}"
            )
        return lines

    def __str__(self) -> str:
        return "\n".join([*self.describe(self.symbols), *(f"assumes {_explained(guard)}" for guard in self.guards)])


def _explained(guard: Guard) -> str:
    return f"{guard} (from {guard.location})" if guard.location else str(guard)
