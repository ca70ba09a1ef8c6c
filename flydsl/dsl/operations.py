"""The functions behind the methods of scalars, vectors and pointers.

They are written with those types, so they come later: the module that defines one puts it here with `provide`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# From `arithmetic`, which loads with the package.
absolute: Callable[[Any], Any]
binary: Callable[[str, Any, Any], Any]
cast: Callable[..., Any]
invert: Callable[[Any], Any]
is_operand: Callable[[Any], bool]
negate: Callable[[Any], Any]
where: Callable[[Any, Any, Any], Any]
with_sign: Callable[[Any, bool], Any]

# From `arith`, `gpu`, `math.functions` and `tensor`, which load with `fx`.
addf: Callable[..., Any]
maximumf: Callable[..., Any]
minimumf: Callable[..., Any]
shrui: Callable[..., Any]
shuffle_xor: Callable[..., Any]
exp2: Callable[..., Any]
rsqrt: Callable[..., Any]
make_view: Callable[[Any, Any], Any]


def provide(function: F) -> F:
    globals()[function.__name__] = function
    return function
