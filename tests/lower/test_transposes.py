"""Transposes through shared memory."""

import numpy as np
import pytest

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
