"""Immutable records of which equal ones are one object. Planning hashes and compares millions of them."""

from __future__ import annotations

import os
import threading
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

_making = threading.RLock()
os.register_at_fork(before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release)


class Interned:
    """A subclass annotates its fields, and its `__new__` passes their values to `intern`."""

    FIELDS: ClassVar[tuple[str, ...]]
    _alive: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]]

    def __init_subclass__(cls) -> None:
        cls.FIELDS, cls._alive = tuple(cls.__annotations__), WeakValueDictionary()

    @classmethod
    def intern(cls, *values: Any) -> Self:
        if (found := cls._alive.get(values)) is None:
            new = object.__new__(cls)
            vars(new).update(zip(cls.FIELDS, values, strict=True))
            with _making:
                found = cls._alive.setdefault(values, new)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.FIELDS)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.__reduce__()[1]!r}"
