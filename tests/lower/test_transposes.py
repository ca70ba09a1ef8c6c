"""Transposes through shared memory."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.backend import simulator
from flydsl.schedule import ElementwiseRank2
from tests.support.graphs import normal, pinned, run


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100"])
def test_a_64_x_64_float32_tile_has_no_bank_conflict(target):
    x, y, plan = normal(72, 128), normal(128, 72), ElementwiseRank2(rows=64, cols=64, width=4)
    with simulator.session() as counts:
        _, out = run(lambda x, y: y + x.mT, x, y, target=target, schedule=pinned(plan))
    np.testing.assert_array_equal(out, y + x.T)
    if not counts.total.shared_requests:
        pytest.skip("a real GPU ran it")
    assert counts.total.bank_conflicts == 0


@pytest.mark.parametrize("axes", [(0, 2, 3, 1), (0, 3, 1, 2)])
def test_a_tile_takes_the_sides_of_a_small_image_as_one_axis(target, axes):
    x = np.random.default_rng(0).standard_normal((2, 24, 7, 6) if axes[1] == 2 else (2, 7, 6, 24)).astype(np.float16)
    function = fg.jit(lambda x: fg.permute_dims(x, axes) * 2)
    program = function.compile(x, target=target)
    assert sorted(program.kernels[0].plan.spans) == [1, 2]
    assert function.compile(x, target=target, schedule=program.schedule).source() == program.source()
    np.testing.assert_array_equal(program(x), x.transpose(axes) * 2)
