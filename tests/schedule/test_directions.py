"""A kernel that rereads a large tensor starts where the kernel before it stopped."""

import numpy as np

import flydsl.graph as fg
from flydsl.schedule.fusion import directions


def turned(program):
    return ["holds the end" in kernel.source for kernel in program.kernels]


def test_only_a_tensor_beyond_the_cache_turns_a_kernel():
    function = fg.jit(lambda x: x / fg.max(x))
    assert turned(function.compile(fg.spec((4096, 4096), fg.float32), target="sm_90")) == [False, False, True]
    assert not any(turned(function.compile(fg.spec((1024, 1024), fg.float32), target="sm_90")))


def test_a_turned_kernel_gives_the_same_values(target, monkeypatch):
    monkeypatch.setattr(directions, "CACHED_BYTES", 1000)
    monkeypatch.setattr(directions, "FINISHING_BYTES", 1000)
    x = np.random.default_rng(0).standard_normal((70, 131)).astype(np.float32)

    def apart(s):
        s["centre"].compute_root()

    for function in (
        lambda x: fg.softmax(x - fg.mean(x, axis=0).named("centre")),
        lambda x: x / fg.max(x).named("centre"),
    ):
        program = fg.jit(function).compile(x, target=target, schedule=apart)
        assert turned(program)[-1]
        np.testing.assert_allclose(program(x), fg.jit(function).reference(x), rtol=1e-5)
