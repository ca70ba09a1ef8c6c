"""Convolutions through the reference evaluator: as they are traced, and as each kind of target lays them out."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ArgumentError
from flydsl.graph.ir.reference import evaluate
from flydsl.graph.passes.convolutions import expand_convolutions
from flydsl.graph.passes.simplify import simplify
from flydsl.targets import TARGETS
from tests.support.convolutions import exact, image, random_case, with_gradients
from tests.support.graphs import assert_close


@pytest.mark.parametrize("seeds", [range(first, first + 20) for first in (0, 20, 40)], ids=str)
def test_random_convolutions_and_their_gradients(seeds):
    for seed in seeds:
        x, weight, transposed, options = random_case(seed)
        y, cotangent, *gradients = exact(x, weight, transposed, **options)
        traced = fg.jit(with_gradients(transposed, **options)).trace(x, weight, cotangent)
        for form in (traced, *(simplify(expand_convolutions(traced, TARGETS[name])) for name in ("sm_90", "gfx942"))):
            for found, expected in zip(evaluate(form, x, weight, cotangent), (y, *gradients), strict=True):
                assert_close(found, expected)


@pytest.mark.parametrize(("taps", "stride", "padding"), [(2, 2, 0), (4, 2, 1), (6, 3, 2), (1, 2, 0)])
def test_a_transposed_convolution_multiplies_no_zeros_between_its_elements(taps, stride, padding):
    def function(x, weight):
        return fg.moveaxis(fg.conv_transpose(x, weight, stride=stride, padding=padding), 1, -1)

    traced = fg.jit(function).trace(image(1, 64, 40, 40), image(64, 32, taps, taps))
    (dot,) = (node for node in expand_convolutions(traced, TARGETS["sm_90"]).nodes if node.op == "dot")
    assert np.prod(dot.results[0].shape) * dot.operands[0].shape[2] <= 41 * 41 * 64 * 32 * taps * taps


@pytest.mark.parametrize(("channels", "is_rounded"), [(3, False), (16, True)])
def test_tf32_is_used_only_where_there_are_many_terms(channels, is_rounded):
    x, weight = image(1, channels, 8, 8, dtype=np.float32), image(8, channels, 3, 3, dtype=np.float32)
    traced = fg.jit(lambda x, weight: fg.conv(x, weight, precision="tf32")).trace(x, weight)
    assert [node.attrs["tf32"] for node in traced.nodes if node.op == "convolution"] == [is_rounded]


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((3, 2, 3), {}, "weight: shape"),
        ((4, 2, 3), {"stride": 2, "output_padding": 2}, "output_padding: .* below the stride"),
        ((4, 2, 3), {"padding": 4}, "padding: 4 leaves"),
        ((4, 2, 3), {"precision": "high"}, "precision"),
    ],
)
def test_conv_transpose_refuses(weight, options, message):
    with pytest.raises(ArgumentError, match=message):
        fg.jit(lambda x, w: fg.conv_transpose(x, w, **options)).trace(image(1, 4, 5), image(*weight))
