import numpy as np
import pytest

import flydsl.graph as fg


def test_the_first_block_is_philoxs_known_answer():
    words = fg.jit(lambda: fg.random.bits(0, 4)).reference()
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("dtype", [fg.bfloat16, fg.float32, fg.float64], ids=str)
def test_distributions(dtype):
    both = fg.jit(lambda: [f(7, (200, 201), dtype=dtype) for f in (fg.random.uniform, fg.random.normal)])
    uniform, normal = (x.astype(float).ravel() for x in both.reference())
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(np.histogram(uniform, 8, (0, 1))[0] / uniform.size, 1 / 8, atol=0.006)
    np.testing.assert_allclose([normal.mean(), normal.var(), np.mean(normal**4) / 3], [0, 1, 1], atol=0.04)
    assert all(abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.02 for x in (uniform, normal))


def test_each_half_of_the_seed_and_the_stream_counts():
    keys = [(1, 0), (2, 0), (1 + 2**32, 0), (1, 1), (1, 2**32), (-1, 0)]
    function = fg.jit(lambda seed, stream: fg.random.bits(seed, 8, stream=stream))
    results = [function.reference(*key) for key in keys]
    assert len(np.unique(results)) == 8 * len(keys)
    np.testing.assert_array_equal([function.reference(*np.int64(key)) for key in keys], results)


@pytest.mark.emulated
def test_dropout_is_one_kernel_with_the_references_bits(target):
    function, x = fg.jit(lambda x, seed: fg.dropout(x + 1, 0.25, seed)), np.full((37, 101), 2, np.float32)
    program = function.compile(x, np.int64(5))
    result = program(x, np.int64(5))
    assert len(program.kernels) == 1
    np.testing.assert_array_equal(result, function.reference(x, np.int64(5)))
    assert set(result.ravel()) == {0, 4} and abs(np.mean(result == 0) - 0.25) < 0.03
    assert not np.array_equal(result, program(x, np.int64(6)))
