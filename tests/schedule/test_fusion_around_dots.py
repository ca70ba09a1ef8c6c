"""What is stored after a dot, and which side of it a norm's reduction joins."""

import flydsl.graph as fg
from flydsl.lower import lower
from flydsl.targets import get_target

MATRIX = fg.spec((2048, 2048), fg.bfloat16)


def steps(fn, *specs, target):
    return lower(fg.jit(fn).trace(*specs), get_target(target)).steps


def test_an_accumulator_is_rounded_before_it_is_stored(target):
    def rotary(a, b, sin, cos):
        y = a @ b
        return fg.concat([-y[:, 1024:], y[:, :1024]], 1) * sin + y * cos

    product, _ = steps(rotary, *[MATRIX] * 4, target=target)
    assert [buffer.dtype for buffer in product.writes] == [fg.bfloat16]


def test_a_residual_is_added_in_the_dot_and_its_norm_takes_one_pass(target):
    def block(a, b, residual):
        h = a @ b + residual
        return fg.rms_norm(h) @ b + h

    first, norm, _ = steps(block, *[MATRIX] * 3, target=target)
    assert len(first.reads) == 3
    assert norm.reads == first.writes
    # On gfx1100 a prologue costs the second dot so little that it takes the scaling, and leaves only the sum.
    assert type(norm.plan).__name__ == ("ReductionSingleBlock" if target == "gfx1100" else "RowPipeline")
