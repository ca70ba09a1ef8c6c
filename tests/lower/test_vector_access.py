"""Vectors that are reversed, strided, repeated or off by a constant still move in wide accesses."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator

VIEWS = {
    "reversed": lambda m, x: m.flip(x, axis=1),
    "every other": lambda m, x: x[:, ::2] - x[:, 1::2],
    "repeated": lambda m, x: m.repeat(x, 2, axis=1),
    "off by one": lambda m, x: x[:, 1:-7] * 2,
    "pairs swapped": lambda m, x: m.reshape(m.stack([-x[:, 1::2], x[:, ::2]], axis=-1), x.shape),
    "reversed scan": lambda m, x: m.flip(m.cumulative_sum(m.flip(x, axis=1), axis=1), axis=1),
}


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
@pytest.mark.parametrize("name", VIEWS)
def test_picked_elements(target, name, dtype):
    x = np.random.default_rng(0).integers(-9, 9, (5, 144)).astype(dtype)
    program = fg.jit(lambda x: VIEWS[name](fg, x)).compile(x, target=target)
    assert "_picked" in program.source()
    np.testing.assert_array_equal(program(x), VIEWS[name](np, x))


@pytest.mark.parametrize("length", [63, 64, 66, 1001])
def test_no_wide_access_passes_the_end(target, length):
    x = np.random.default_rng(1).standard_normal(length).astype(np.float16)
    program = fg.jit(lambda x: (x[::2] * 2, x[3:] * 2, x[::-1] * 2)).compile(x, target=target)
    with simulator.session(sanitize=True):
        for found, expected in zip(program(x), (x[::2], x[3:], x[::-1]), strict=True):
            np.testing.assert_array_equal(found, expected * 2)


def test_vectors_narrow_where_each_element_is_a_load():
    def width(columns):
        program = fg.jit(lambda x: fg.max(x, axis=1)).compile(fg.spec((64, 512, columns), fg.bfloat16), target="sm_90")
        return program.kernels[0].plan.width

    assert width(3001) < width(3000) == 8


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_scan_behind_one_zero_is_one_kernel(target, dtype):
    def shifted(x):
        ahead = fg.concat([fg.zeros_like(x[:, :1]), fg.cumulative_sum(x[:, :-1], axis=1)], axis=1)
        return ahead, fg.cumulative_sum(x, axis=1, include_initial=True)

    x = np.random.default_rng(2).integers(-9, 9, (3, 77)).astype(dtype)
    program = fg.jit(shifted).compile(x, target=target)
    expected = np.cumulative_sum(x, axis=1, include_initial=True)
    assert len(program.kernels) == 2
    for found in program(x):
        np.testing.assert_array_equal(found, expected[:, : found.shape[1]])
