"""What copy atoms and matrix atoms share: the values of their operation's fields."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

from flydsl.errors import ArgumentError


class Stateful:
    """For a dataclass with these two fields."""

    op: Any
    state: dict[str, Any]

    def set_value(self, field: Any, value: Any = None) -> Self:
        """A new atom with one field changed, or with a dict of them."""
        changes = field if isinstance(field, dict) else {field: value}
        for name in changes.keys() - self.op.fields.keys():
            raise ArgumentError(f"{name}: {self.op} has no such field; it has {', '.join(self.op.fields) or 'none'}")
        return replace(self, state=self.state | changes)  # type: ignore[type-var]
