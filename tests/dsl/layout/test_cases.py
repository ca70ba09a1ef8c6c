"""Recorded answers for 34 operations, and inputs on which other implementations go wrong."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from flydsl import ArgumentError
from flydsl.dsl import layout as fx

L = fx.make_layout


def load(name):
    return [json.loads(line) for line in (Path(__file__).parent / name).read_text().splitlines()]


def decode(value):
    if isinstance(value, list):
        return tuple(map(decode, value))
    if not isinstance(value, dict):
        return value
    if "tile" in value:
        return fx.make_tile(*decode(value["tile"]))
    if "swizzle" in value:
        swizzle = fx.static(fx.SwizzleType.get(*value["swizzle"]))
        return fx.make_composed_layout(swizzle, value["offset"], decode(value["layout"]))
    return L(value["shape"], value["stride"])


def canonical(shape, stride):
    """Without one-element tuples, and with stride 0 for extent 1: neither changes the function."""
    if not isinstance(shape, tuple):
        return f"{shape}:{0 if shape == 1 else stride}"
    modes = list(map(canonical, shape, stride))
    return modes[0] if len(modes) == 1 else modes


def comparable(value):
    if isinstance(value, fx.Layout):
        return canonical(value.shape.unpack(), value.stride.unpack())
    return tuple(map(comparable, value)) if isinstance(value, tuple) else value


@pytest.mark.parametrize(
    "case", load("layout-cases.jsonl") + load("layout-upstream-wrong.jsonl"), ids=lambda c: c["op"]
)
def test_recorded_answer(case):
    assert comparable(getattr(fx, case["op"])(*decode(case["args"]))) == comparable(decode(case["expect"]))


def test_make_layout_like_keeps_a_broadcast():
    assert fx.make_layout_like(L((4, 8, 2), (64, 2, 0))) == L((4, 8, 2), (8, 1, 0))


def test_sizes_and_strides_do_not_wrap_at_32_bits():
    huge = L((65536, 65536), (1, 65536))
    assert fx.size(huge) == fx.cosize(huge) == 2**32
    assert L(2, 2**32)(1) == 2**32


def test_zipped_divide_leaves_an_untouched_mode_in_the_rest():
    assert fx.zipped_divide(L((8, 8), (8, 1)), (None, 2)) == L(((1, 2), (8, 4)), ((0, 1), (8, 2)))


def test_slice_without_a_free_position_is_empty():
    empty = fx.slice(L((4, 8), (1, 4)), (1, 2))
    assert (empty.rank, fx.size(empty), str(empty)) == (0, 1, "Layout<():()>")


def test_idx2crd_gives_a_broadcast_mode_coordinate_zero():
    assert fx.idx2crd(1, L((2, 4), (0, 1))) == (0, 1)


@pytest.mark.parametrize(
    ("operation", "arguments", "message"),
    [
        (fx.left_inverse, [L((2, 2), (2, 3))], "no left inverse"),
        (fx.composition, [L((4, 6), (6, 1)), L(4, 3)], "is not a layout"),
        (fx.composition, [L((4, 6), (6, 1)), L(6, 1)], "is not a layout"),
        (fx.composition, [L((4, 6), (6, 1)), L((3, 2), (1, 3))], "is not a layout"),
        (fx.complement, [L((2, 2), (1, 1)), 8], "no complement"),
        (fx.complement, [L((2, 2), (1, 3)), 12], "no complement"),
        (fx.logical_divide, [L((8, 8), (8, 1)), (2, 2, 2)], "has rank 3, but .* has rank 2"),
        (fx.recast_layout, [L((3, 4), (1, 3)), 16, 32], "cannot be recast"),
    ],
)
def test_inputs_without_an_answer_raise_at_the_callers_line(operation, arguments, message):
    with pytest.raises(ArgumentError, match=rf"test_cases.py:\d+: .*{message}"):
        operation(*arguments)


def test_the_algebra_needs_no_mlir():
    program = (
        "import sys, flydsl.expr as fx;"
        "print(fx.logical_divide(fx.make_layout(12, 1), 4), any(name.startswith('mlir') for name in sys.modules))"
    )
    root = Path(__file__).parents[3]
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=root)
    assert output.stdout.split() == ["Layout<(4,3):(1,4)>", "False"]
