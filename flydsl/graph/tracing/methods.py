"""Where an object keeps the jit functions that its decorated methods have become."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_ATTRIBUTE = "_flydsl_methods"


class _Methods(dict[Any, Any]):
    """A copy of the object, or a pickle, starts without programs."""

    def __init__(self, owner: Any = None) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        return _Methods, ()


_without_attributes: dict[int, _Methods] = {}  # these objects have nowhere to keep them, and so stay alive


def kept_with(instance: Any, key: Any, make: Callable[[], T]) -> T:
    """What `make` gave the first time. It is freed with the instance."""
    home: Any = getattr(instance, "__dict__", None)
    home, name = (home, _ATTRIBUTE) if isinstance(home, dict) else (_without_attributes, id(instance))
    methods = home.get(name)
    if methods is None or methods.owner is not instance:
        methods = home[name] = _Methods(instance)
    made: T = methods[key] if key in methods else methods.setdefault(key, make())
    return made
