"""Products, convolutions and pooling through the reference evaluator."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import flydsl.graph as fg
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.convolutions import expand_convolutions
from flydsl.graph.passes.simplify import simplify
from flydsl.targets import TARGETS


def random(*shapes):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape) for shape in shapes]


def assert_gives(function, arrays, expected):
    traced = fg.jit(function).trace(*arrays)
    simplified = simplify(expand_convolutions(traced, TARGETS["sm_90"]))
    for form in (traced, simplified):
        np.testing.assert_allclose(evaluate(form, *arrays)[0], expected, atol=1e-12, strict=True)
    return [node for node in simplified.nodes if node.op == "dot"]


@pytest.mark.parametrize(
    ("shapes", "dot"),
    [
        (((3, 5), (5, 7)), (1, 3, 7)),
        (((5,), (5,)), (1, 1, 1)),
        (((2, 3, 5), (5,)), (1, 6, 1)),
        (((5,), (2, 5, 7)), (1, 1, 14)),
        (((2, 4, 3, 5), (1, 1, 1, 5, 7)), (1, 24, 7)),
        (((3, 5), (2, 5, 7)), (2, 3, 7)),
        (((2, 1, 3, 5), (4, 5, 7)), (8, 3, 7)),
        (((3, 0), (0, 7)), None),
        (((0, 3, 5), (0, 5, 7)), None),
    ],
)
def test_matmul(shapes, dot):
    a, b = random(*shapes)
    dots = assert_gives(lambda a, b: a @ b, (a, b), a @ b)
    assert [node.results[0].shape for node in dots] == ([dot] if dot else [])


def test_any_axes():
    a, b = random((3, 2, 4, 5), (5, 6, 3, 2))
    assert_gives(
        lambda a, b: fg.dot_general(a, b, ((3, 0), (0, 2)), ((1,), (3,))), (a, b), np.einsum("kbml,lnkb->bmn", a, b)
    )
    assert_gives(lambda a, b: fg.tensordot(b, a), (a, b), np.tensordot(b, a))
    assert_gives(lambda a, b: fg.vecdot(a, b[:, 0, 0, 0]), (a, b), np.vecdot(a, b[:, 0, 0, 0]))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bhqd, bhkd -> bqhk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("kj,ji", [(2, 3), (3, 4)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("i,j", [(3,), (4,)]),
        ("ab,ab->ab", [(3, 1), (3, 4)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,ik->...", [(3, 2, 1), (3, 4)]),
        ("ab,bc,cb,->b", [(2, 3), (3, 4), (4, 3), ()]),
    ],
)
def test_einsum(subscripts, shapes):
    arrays = random(*shapes)
    assert_gives(lambda *xs: fg.einsum(subscripts, *xs), arrays, np.einsum(subscripts, *arrays))


@pytest.mark.parametrize(
    ("dtypes", "out_dtype", "expected"),
    [
        ((np.float16, np.float16), None, np.float16(3000 * 4)),
        ((ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2), None, np.float32(12000)),
        ((ml_dtypes.bfloat16, np.int8), fg.float32, np.float32(12000)),
        ((np.int8, np.uint8), fg.int32, np.int32(12000)),
        ((np.int8, np.int8), None, np.int8(12000 % 256 - 256)),
        ((bool, bool), None, np.True_),
    ],
)
def test_accumulators(dtypes, out_dtype, expected):
    a, b = (np.full(3000, 2).astype(dtype) for dtype in dtypes)
    function = simplify(fg.jit(lambda a, b: fg.matmul(a, b, out_dtype=out_dtype)).trace(a, b))
    np.testing.assert_array_equal(evaluate(function, a, b)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((2, 4, 9), (6, 2, 3)), {"groups": 2, "stride": 2}),
        (((2, 3, 7, 8), (5, 3, 3, 2)), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)}),
        (((1, 4, 5, 6), (4, 1, 3, 5)), {"groups": 4, "padding": "same"}),
        (((1, 2, 4, 5, 3), (3, 2, 2, 2, 1)), {"padding": 1}),
    ],
)
def test_conv(shapes, options):
    arrays = random(*shapes, shapes[1][:1])
    expected = getattr(F, f"conv{len(shapes[0]) - 2}d")(*map(torch.from_numpy, arrays), **options)
    is_depthwise = shapes[1][1] == 1  # and then a sum over each window
    assert len(assert_gives(lambda *xs: fg.conv(*xs, **options), arrays, expected.numpy())) == (not is_depthwise)


def test_pooling():
    (x,) = random((2, 3, 7, 8))
    tensor = torch.from_numpy(x)
    assert_gives(lambda x: fg.max_pool(x, 3, stride=2, padding=1), [x], F.max_pool2d(tensor, 3, 2, 1).numpy())
    assert_gives(lambda x: fg.avg_pool(x, (2, 3), padding=1), [x], F.avg_pool2d(tensor, (2, 3), padding=1).numpy())


@pytest.mark.parametrize("subscripts", ["ij,jk->i", "ij,jk->k", "ij,jk,kl->il"])
@pytest.mark.parametrize(
    ("first", "last", "out_dtype", "expected"),
    [
        (np.int8, np.int8, fg.int32, np.int32),
        (np.bool_, np.bool_, fg.int32, np.int32),
        (np.int8, np.float32, None, np.float32),
        (np.bool_, np.float32, None, np.float32),
    ],
)
def test_einsum_keeps_partial_sums_wider_than_narrow_operands(subscripts, first, last, out_dtype, expected):
    kinds = [first] * subscripts.count(",") + [last]
    generator = np.random.default_rng(0)
    arrays = [generator.integers(0, 16, (23, 23)).astype(np.float32).astype(kind) for kind in kinds]
    exact = np.einsum(subscripts, *(array.astype(np.float64) for array in arrays))
    assert_gives(lambda *xs: fg.einsum(subscripts, *xs, out_dtype=out_dtype), arrays, exact.astype(expected))


@pytest.mark.parametrize(("dtype", "expected"), [(np.float16, np.float16), (ml_dtypes.float8_e4m3fn, np.float32)])
def test_einsum_does_not_overflow_before_it_multiplies(dtype, expected):
    a, b = np.full((3, 4), 2.0**-6, dtype), np.full((4, 300), 256, dtype)
    assert_gives(lambda a, b: fg.einsum("ij,jk->i", a, b), (a, b), np.full(3, 4800, expected))
