"""Sums that wait for a row's maximum take one pass, however they are spelled."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import KernelFault
from flydsl.lower import lower
from flydsl.schedule import RowPipeline
from flydsl.schedule.fusion.rescaling import online_softmax
from flydsl.targets import TARGETS
from tests.support.graphs import normal, pinned, run


def peak(z):
    return fg.max(z, axis=-1, keepdims=True)


def total(z):
    return fg.sum(z, axis=-1)


SPELLINGS = {
    "logsumexp": lambda z, t, v: fg.logsumexp(z, -1),
    "cross-entropy": lambda z, t, v: fg.cross_entropy(z, t),
    "indexed log-softmax": lambda z, t, v: fg.log_softmax(z)[fg.arange(z.shape[0]), t],
    "one-hot": lambda z, t, v: total(fg.where(fg.arange(z.shape[1]) == t[:, None], fg.log_softmax(z), 0)),
    "soft labels": lambda z, t, v: total(abs(v) * fg.log_softmax(z)),
    "expectation": lambda z, t, v: total(fg.softmax(z) * v),
    "entropy": lambda z, t, v: -total(fg.exp(fg.log_softmax(z)) * fg.log_softmax(z)),
    "collision": lambda z, t, v: total(fg.softmax(z) ** 2),
    "temperature": lambda z, t, v: total(fg.exp2((z - peak(z)) * 0.7)),
    "softmin": lambda z, t, v: total(fg.exp(fg.min(z, axis=-1, keepdims=True) - z) * v),
    "sink": lambda z, t, v: total(fg.exp(z - fg.maximum(peak(z), 3))),
    "mask": lambda z, t, v: total(fg.where(v > 0, fg.exp(z - peak(z)), 0)),
}
COLUMNS = 300


def large_buffers(function, target):
    lowered = lower(function, TARGETS[target])
    return [b.name for step in lowered.steps for b in step.writes if b.role == "temporary" and b.size >= 4096 * 32768]


@pytest.mark.parametrize("name", SPELLINGS)
def test_after_a_dot_it_is_right_and_stores_no_logits(name):
    fn = fg.jit(lambda x, w, t, v: SPELLINGS[name]((x @ w.T).to(fg.float32), t, v))
    specs = [fg.spec(shape, fg.bfloat16) for shape in ((4096, 512), (32768, 512))]
    function = fn.trace(*specs, fg.spec((4096,), fg.int64), fg.spec((32768,), fg.float32))
    assert not large_buffers(function, "gfx950" if len(name) % 2 else "sm_90")

    arrays = normal(5, 32, dtype=np.float16), normal(COLUMNS, 32, dtype=np.float16), np.arange(5) * 70, normal(COLUMNS)
    program = fn.compile(*arrays, target="gfx942", schedule=lambda s: s.outputs[0].compute_with(s.find("dot")))
    assert "online softmax" in program.explain()
    np.testing.assert_allclose(program(*arrays), fn.reference(*arrays), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["logsumexp", "soft labels", "expectation", "entropy", "sink"])
def test_long_rows_keep_large_offsets_and_special_values(name):
    z = normal(6, COLUMNS) * 3
    z[0] += 30000
    z[1, ::3], z[2], z[3, 200], z[4, 7] = -np.inf, -np.inf, np.inf, np.nan
    arrays, fn = (z, np.zeros(6, np.int64), normal(COLUMNS)), SPELLINGS[name]
    program, actual = run(fn, *arrays, target="sm_90", schedule=pinned(RowPipeline(residence="streaming", threads=32)))
    assert "online softmax" in program.explain()
    np.testing.assert_allclose(actual, fg.jit(fn).reference(*arrays), rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda z: total((z / peak(abs(z))) ** 2),
        lambda z: total(z - fg.mean(z, axis=-1, keepdims=True)),
        lambda z: total(z - fg.min(z, axis=-1, keepdims=True)),
        lambda z: total((z < 9) * (z - peak(fg.where(z < 9, z, -np.inf)))),
    ],
    ids=["a scale that prevents overflow", "a deviation from the mean", "from the minimum", "from a masked maximum"],
)
def test_what_would_lose_range_or_precision_is_left_alone(fn):
    (group,) = lower(fg.jit(fn).trace(normal(6, COLUMNS)), TARGETS["sm_90"]).scheduled.groups
    assert len(group.region.passes) == 2 and online_softmax(group.region) is group.region


def test_a_class_out_of_range_is_still_an_error():
    with pytest.raises(KernelFault, match="out of range"):
        fg.jit(lambda x, t: fg.cross_entropy(x @ x.T, t), target="gfx942")(normal(8, 8), np.full(8, 8))


def test_the_gradient_of_cross_entropy_stores_no_one_hot_tensor():
    gradient = fg.grad(lambda z, t: fg.mean(fg.cross_entropy(z, t)))
    function = gradient.trace(fg.spec((4096, 32768), fg.bfloat16), fg.spec((4096,), fg.int64))
    assert not large_buffers(function, "gfx950")
