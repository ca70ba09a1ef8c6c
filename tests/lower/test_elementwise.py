import re

import ml_dtypes
import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.schedule import ElementwiseRank2, ElementwiseVector, Generic
from tests.support.graphs import BF16, assert_close, normal, pinned, plans, run

equal = np.testing.assert_array_equal


@pytest.mark.parametrize("size", [1, 3, 8, 255, 1024, 2049])
def test_a_chain_is_one_kernel(target, size):
    x, y = normal(size), normal(size, seed=1)
    program, (out, total) = run(lambda x, y: (fg.exp(x) * y - 1, x + y), x, y, target=target)
    assert plans(program) == ["ElementwiseVector"]
    assert_close(out, np.exp(x.astype(float)) * y - 1)
    equal(total, x + y)


@pytest.mark.parametrize(
    "record",
    [
        Generic(),
        ElementwiseVector(threads=64, width=8, unroll=3),
        ElementwiseVector(threads=96, width=1),
        ElementwiseVector(width=32),
        ElementwiseRank2(),
        ElementwiseRank2(rows=3, cols=24, threads_x=6, threads_y=3, width=4),
    ],
    ids=str,
)
@pytest.mark.emulated
def test_broadcasts_under_each_plan(target, record):
    x, row, column = normal(3, 13, 37, dtype=BF16), normal(37, dtype=BF16), normal(13, 1, dtype=BF16)
    program, out = run(lambda x, r, c: (x + r) * c, x, row, column, target=target, schedule=pinned(record))
    assert plans(program) == [type(record).__name__]
    equal(out, (x + row) * column)


@pytest.mark.parametrize("width", [2, 4])
def test_long_lines_that_vectors_do_not_divide(target, width):
    def function(x, scale, picks):
        planes = fg.permute_dims(x[:, 1:-1], (0, 2, 1))
        return (fg.concat([planes[:, :1], planes[:, 1:, ::-1]], 1) + fg.arange(1031)) * scale[picks][:, None]

    arrays = normal(2, 1033, 3), normal(5, seed=1), np.array([4, 0, 2])
    program, out = run(function, *arrays, target=target, schedule=pinned(ElementwiseVector(width=width, unroll=1)))
    assert "in one line" in program.kernels[0].source
    planes = arrays[0][:, 1:-1].transpose(0, 2, 1)
    joined = np.concatenate([planes[:, :1], planes[:, 1:, ::-1]], 1)
    equal(out, (joined + np.arange(1031, dtype=np.float32)) * arrays[1][arrays[2]][:, None])


@pytest.mark.parametrize(("shift", "width"), [(1, 2), (4, 4)])
def test_a_stencil_with_odd_shifts_gets_narrow_vectors(target, shift, width):
    def curvature(x):
        return x[:, : -2 * shift] + x[:, 2 * shift :] - x[:, shift:-shift]

    flat = lambda s: s.outputs[0].plan(ElementwiseVector())  # noqa: E731
    program, out = run(curvature, x := normal(5, 420), target=target, schedule=flat)
    assert program.kernels[0].plan.width == width and ("odd shifts" in str(program.explain())) == (shift == 1)
    equal(out, curvature(x))


def test_an_input_with_gaps_does_not_widen_the_vectors(target):
    program, out = run(lambda x: x[::3].to(fg.float16), x := np.arange(3003).astype(np.uint8), target=target)
    assert program.kernels[0].plan.width == 8 and "has gaps" in str(program.explain())
    equal(out, x[::3].astype(np.float16))


def test_the_two_forms_of_a_stencil_stay_in_registers(target):
    stencil = fg.jit(
        lambda u: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, 2:], schedule=lambda s: s.outputs[0].plan(ElementwiseVector())
    )
    (kernel,) = stencil.compile(fg.spec((8191, 8191), fg.float32), target=target).kernels
    assert "in one line" in kernel.source
    assert not re.search(r"\.local |scratch_store", kernel.assembly)


@pytest.mark.parametrize(
    ("shape", "dtype", "plan"),
    [
        ((64, 128), BF16, "ElementwiseRank2"),
        ((72, 40), np.float32, "ElementwiseRank2"),
        ((67, 9), np.float64, "ElementwiseRank2"),
        ((32, 144), np.int8, "ElementwiseRank2"),
        ((8, 8), np.float16, "ElementwiseRank2"),
        ((7, 50), np.float32, "ElementwiseVector"),
        ((50, 7), np.float32, "ElementwiseVector"),
    ],
)
def test_transposes(target, shape, dtype, plan):
    x, y = (normal(*shape[::-1]) * 20).astype(dtype), (normal(*shape, seed=1) * 20).astype(dtype)
    program, out = run(lambda x, y: x.T + y, x, y, target=target)
    assert plans(program) == [plan]
    equal(out, x.T + y)


@pytest.mark.emulated
def test_a_transpose_among_batch_axes(target):
    x = normal(3, 20, 2, 33)
    program, out = run(lambda x: fg.permute_dims(x, (0, 3, 2, 1)), x, target=target)
    assert plans(program) == ["ElementwiseRank2"]
    equal(out, x.transpose(0, 3, 2, 1))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1:, 1:],
        lambda a: a[::-1, ::-2],
        lambda a: a[:, :32],
        lambda a: a.reshape(-1)[1:321].reshape(10, 32),
        lambda a: np.broadcast_to(a[0], (4, 40)),
        lambda a: a[2, 3, ...],
        lambda a: a[:0],
    ],
    ids=["offset", "reversed", "gaps", "misaligned", "broadcast", "rank 0", "empty"],
)
def test_inputs_of_any_strides(target, view):
    x = view(normal(9, 40))
    equal(run(lambda x: x + x, x, target=target)[1], x + x)


@pytest.mark.parametrize("half", [16, 5])
def test_concat_of_computed_slices(target, half):
    x, scale = normal(3, 5, 2 * half, dtype=BF16), normal(5, 2 * half, dtype=BF16)
    program, out = run(lambda x, s: fg.concat([-x[..., half:], x[..., :half]], axis=-1) * s, x, scale, target=target)
    assert len(program.kernels) == 1
    equal(out, np.concatenate([-x[..., half:], x[..., :half]], -1) * scale)


def test_padding_surrounds_the_computed_value(target):
    x = normal(5, 6)
    _, out = run(lambda x: fg.pad(x + 1, ((1, 2), (3, 3)), -7.0).reshape((6, 16)), x, target=target)
    equal(out, np.pad(x + 1, ((1, 2), (3, 3)), constant_values=-7).reshape(6, 16))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.emulated
def test_gather_of_a_computed_value(target, axis):
    x, indices = normal(11, 16), np.array([3, -1, 0, 10, -11, 3, 7, 2], np.int64)
    program, out = run(lambda x, i: fg.take(x + x, i, axis=axis), x, indices, target=target)
    assert len(program.kernels) == 1
    equal(out, np.take(x + x, indices, axis))


@pytest.mark.parametrize(
    "dtype",
    [np.bool_, np.int8, np.uint8, np.int16, np.uint32, np.int64, np.float16, np.float64, ml_dtypes.float8_e4m3fn],
)
def test_every_element_size_is_moved_and_converted(target, dtype):
    x = np.abs(normal(67) * 40).round().astype(np.float32) * (normal(67, seed=1) > 0)
    _, (there, back) = run(lambda x, y: (x.to(dtype), y.to(fg.float32)), x, x.astype(dtype), target=target)
    equal(there.view(np.uint8), x.astype(dtype).view(np.uint8))
    equal(back, x.astype(dtype).astype(np.float32))
