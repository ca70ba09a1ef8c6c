"""`fx`: the kernel language. Every public name of the children below is also a name of this module."""

# ruff: noqa: F403

import builtins as _builtins
import sys as _sys

from flydsl.expr import (
    arith,
    buffer_ops,
    control,
    coop,
    derived,
    enum,
    gpu,
    llvm,
    math,
    meta,
    numeric,
    nvvm,
    primitive,
    random,
    rocdl,
    typing,
    utils,
    vector,
)
from flydsl.expr.arith import *
from flydsl.expr.control import *
from flydsl.expr.derived import *
from flydsl.expr.enum import *
from flydsl.expr.gpu import *
from flydsl.expr.llvm import *
from flydsl.expr.math import *
from flydsl.expr.numeric import *
from flydsl.expr.primitive import *
from flydsl.expr.struct import *  # its `struct` decorator takes the place of the child of that name
from flydsl.expr.typing import *

range = _builtins.range  # `fx.range(..., init=...)` is the same loop as `range(..., init=...)`

_CHILDREN = (
    arith,
    control,
    derived,
    enum,
    gpu,
    llvm,
    math,
    numeric,
    primitive,
    _sys.modules[f"{__name__}.struct"],
    typing,
)

__all__ = ["buffer_ops", "coop", "meta", "nvvm", "random", "rocdl", "utils", "vector"]
__all__ += sorted({name for child in _CHILDREN for name in child.__all__})
