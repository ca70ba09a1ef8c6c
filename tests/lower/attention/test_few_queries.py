"""`FlashAttention(share_keys=True)`: a few queries, whose keys are dealt to the warps of a cluster."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ScheduleError
from flydsl.lower import lower
from flydsl.schedule import FlashAttention
from flydsl.targets import TARGETS
from tests.support.attention import assert_accurate, exact, operands

pytestmark = pytest.mark.parametrize("target", ["sm_90"], indirect=True)


def pin(**fields):
    return lambda s: s.find("attention", 0).plan(FlashAttention(share_keys=True, **fields))


@pytest.mark.parametrize(
    ("sizes", "fields"),
    [
        ({"heads": 8, "key_heads": 2, "queries": 1, "keys": 300, "depth": 64}, {}),
        ({"heads": 1, "queries": 11, "keys": 277, "depth": 40, "features": 72}, {"splits": 1, "bc": 16}),
    ],
    ids=["grouped", "ragged"],
)
def test_values_and_statistics(target, sizes, fields):
    q, k, v, _ = operands(**sizes)
    function = fg.jit(lambda q, k, v: fg.flash_attention(q, k, v, return_lse=True))
    program = function.compile(q, k, v, target=target, schedule=pin(**fields) if fields else None)
    assert [kernel.plan.share_keys for kernel in program.kernels] == [True]
    for actual, expected in zip(program(q, k, v), exact(q, k, v), strict=True):
        assert_accurate(actual, expected, q.dtype)


def test_the_unwritten_part_of_a_cache_may_hold_anything(target):
    q, k, v, _ = operands(batch=3, heads=1, queries=2, keys=200, depth=64)
    mask = (np.arange(200) < np.array([0, 7, 150])[:, None]).reshape(3, 1, 1, 200)
    expected, _ = exact(q, k, v, mask_mod=lambda *_: mask)
    k[~mask[:, :, 0]], v[~mask[:, :, 0]] = np.inf, np.nan
    program = fg.jit(lambda q, k, v, mask: fg.flash_attention(q, k, v, mask=mask)).compile(q, k, v, mask, target=target)
    assert len(program.kernels) == 1
    assert_accurate(program(q, k, v, mask), expected)


def test_a_long_cache_keeps_the_engine_that_skips_masked_tiles(target):
    def plans(queries, keys, schedule=None):
        specs = [fg.spec((8, 8, rows, 128), fg.bfloat16) for rows in (queries, keys, keys)]
        return [step.plan for step in lower(fg.jit(fg.flash_attention).trace(*specs), TARGETS[target], schedule).steps]

    assert plans(4, 512)[0].share_keys and not plans(4, 8192)[0].share_keys
    with pytest.raises(ScheduleError, match="share_keys: it takes a fixed number of queries, at most 16"):
        plans(17, 512, pin())
