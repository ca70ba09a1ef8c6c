"""Arrays without elements, without axes, or with gaps."""

import numpy as np

import flydsl.graph as fg
from tests.support.answers import Case, each, ones

F16, F32 = np.float16, np.float32
STRIDED = np.lib.stride_tricks.as_strided(np.arange(12, dtype=F32), (2, 2, 2), (32, 8, 4))


def empty(*shape, dtype=F32):
    return np.zeros(shape, dtype)


ODD = {
    "reshape assumes contiguity": Case(
        lambda x: x.reshape(2, 4) + 1, STRIDED, [[1, 2, 3, 4], [9, 10, 11, 12]], everywhere=True
    ),
    "sum of nothing": Case(lambda x: fg.sum(x, 0), np.zeros((0, 3), F32), [0, 0, 0], everywhere=True),
    "no sums": Case(lambda x: fg.sum(x, 1), np.zeros((0, 3), F32), [], everywhere=True),
    "rank 0": Case(lambda x: fg.sum(x) * 2, np.array(1.5, F32), 3, everywhere=True),
    "a dot of no terms": Case(lambda a, b: a @ b + 1, (empty(2, 0), empty(0, 3)), np.ones((2, 3))),
    "reductions": Case(lambda x: fg.stack([fg.prod(x), fg.mean(x), fg.logsumexp(x)]), empty(0), [1, np.nan, -np.inf]),
    "a scan": Case(lambda x: fg.cumulative_sum(x, 1, include_initial=True), empty(2, 0), [[0], [0]]),
    "a softmax": Case(fg.softmax, empty(2, 0), empty(2, 0)),
    "padding": Case(lambda x: fg.pad(x, ((1, 1),), 7), empty(0), [7, 7]),
    "a scatter": Case(lambda x, i: x.at[i].add(x[i]), (ones(2), empty(0, dtype=int)), [1, 1]),
}


@each(ODD)
def test_an_odd_array_gives_the_right_answer(case, target):
    case.check()


def test_an_empty_result_launches_nothing():
    assert not fg.jit(lambda x: fg.sum(x, 1)).compile(fg.spec((0, 3), fg.float32)).kernels
