"""`fx.random`."""

import numpy as np
import pytest

import flydsl.expr as fx
from tests.support.one_kernel import run


def test_the_published_answer_for_a_zero_counter_and_key():
    assert [int(word) for word in fx.random.randint4x(0, 0)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.emulated
def test_every_bit_of_the_seed_and_the_offset_counts_at_run_time_too(target):
    def body(pairs, out):
        words = fx.random.randint4x(pairs[fx.thread_idx.x, 0], pairs[fx.thread_idx.x, 1])
        out[fx.thread_idx.x, None].store(fx.Vector.from_elements(words))

    pairs = np.array([[0, 0], [1, 0], [1 << 63, 0], [0, 1], [0, 1 << 63]], np.uint64)
    run(body, pairs, out := np.zeros((5, 4), np.uint32), block=5)
    assert out.tolist() == [[int(word) for word in fx.random.randint4x(*pair)] for pair in pairs.tolist()]
    assert len(np.unique(out)) == 20


def test_distributions(target):
    def body(out):
        offset = fx.block_idx.x * 256 + fx.thread_idx.x
        for row, value in enumerate((*fx.random.rand4x(7, offset), *fx.random.randn4x(7, offset))):
            out[row, offset] = value

    run(body, out := np.full((8, 4096), np.nan, np.float32), grid=16, block=256)
    uniform, normal = out[:4], out[4:]
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(np.histogram(uniform, 8, (0, 1))[0], 2048, rtol=0.1)
    np.testing.assert_allclose(np.cov(normal), np.eye(4), atol=0.08)
    np.testing.assert_allclose([normal.mean(), (abs(normal) > 1.96).mean()], [0, 0.05], atol=0.015)
