import itertools
import math
import random

import numpy as np
import pytest

from flydsl.schedule.ir.buffers import row_major
from flydsl.schedule.ir.index import ZERO, Division, dot, recombine, reshape, unflatten, variable

EXTENTS = {"a": 7, "b": 12, "c": 4}
POINTS = [dict(zip(EXTENTS, point, strict=True)) for point in itertools.product(*map(range, EXTENTS.values()))]


def random_index(rng, depth):
    """An index, and the same function computed by NumPy at every point."""
    if depth == 0:
        name = rng.choice(list(EXTENTS))
        return variable(name, EXTENTS[name]), np.array([point[name] for point in POINTS])
    index, values = random_index(rng, depth - 1)
    k = rng.choice([1, 2, 3, 4, 6, 8, 12, 16, 48])
    match rng.randrange(6):
        case 0:
            return index // k, values // k
        case 1:
            return index % k, values % k
        case 2:
            return index * -1 + k, k - values
        case 3:
            return index - k, values - k
    other, other_values = random_index(rng, rng.randrange(depth))
    return recombine(index * k + other), values * k + other_values


def divisions(index):
    for atom, _ in index.terms:
        if isinstance(atom, Division):
            yield atom
            yield from divisions(atom.operand)


@pytest.mark.parametrize("seed", range(8))
def test_simplification_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(60):
        index, values = random_index(rng, 6)
        assert [index.evaluate(point) for point in POINTS] == values.tolist(), index
        assert index.bounds[0] <= values.min() <= values.max() <= index.bounds[1]
        assert all(division.operand.bounds[0] >= 0 for division in divisions(index))


@pytest.mark.parametrize("shape", [(5,), (3, 4), (2, 1, 17, 6), (7, 9, 11), (4, 8, 16, 2)])
def test_a_contiguous_walk_is_recognised(shape):
    flat = variable("i", math.prod(shape))
    assert dot(unflatten(flat, shape), row_major(shape)) == flat


@pytest.mark.parametrize(("old", "new"), [((6, 4), (3, 8)), ((2, 3, 4), (24,)), ((1, 24, 1), (2, 1, 12)), ((), (1, 1))])
def test_reshape_keeps_the_row_major_position(old, new):
    coordinates = [variable(f"x{axis}", extent) for axis, extent in enumerate(old)]
    moved = reshape(coordinates, old, new)
    for position, point in enumerate(np.ndindex(old)):
        values = {f"x{axis}": value for axis, value in enumerate(point)}
        assert tuple(c.evaluate(values) for c in moved) == np.unravel_index(position, new)


def test_the_position_in_a_vector_leaves_divisions():
    vector, element = variable("vector", 1024), variable("element", 8)
    flat = vector * 8 + element
    assert flat // 128 == vector // 16
    assert flat % 128 - element == vector % 16 * 8
    assert variable("one", 1) == ZERO
