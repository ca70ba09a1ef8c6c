"""Tables of small functions whose right answers are known."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import flydsl.graph as fg
from tests.support.graphs import pinned

TARGETS = ("gfx942", "sm_90", "gfx1100")


class Case(NamedTuple):
    """`arrays` is one array or a tuple. Cases take turns among the targets, unless one runs `everywhere`."""

    function: Any
    arrays: Any
    expected: Any
    plan: Any = None
    tolerance: float = 1e-4
    everywhere: bool = False

    def check(self):
        arrays = self.arrays if isinstance(self.arrays, tuple) else (self.arrays,)
        compiled = fg.jit(lambda *xs: self.function(*xs).named("out"), schedule=self.plan and pinned(self.plan))
        for result in (compiled.reference(*arrays), compiled(*arrays)):
            assert result.shape == np.shape(self.expected)
            slack = 0 if self.everywhere else self.tolerance
            np.testing.assert_allclose(result.astype(float), np.asarray(self.expected, float), self.tolerance, slack)


def each(cases):
    """Gives a test a `case` and its `target`."""
    chosen = [
        pytest.param(case, target, id=f"{name}-{target}")
        for number, (name, case) in enumerate(cases.items())
        for target in (TARGETS if case.everywhere else [TARGETS[number % len(TARGETS)]])
    ]
    return pytest.mark.parametrize(("case", "target"), chosen)


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)
