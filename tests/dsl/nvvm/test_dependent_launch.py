"""A kernel that starts before the one ahead of it has ended, and what the sanitizer lets it touch until it waits."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from flydsl import ArgumentError
from flydsl.errors import KernelFault
from tests.support.graphs import normal


@flyc.kernel
def scale(x: fx.Tensor, weight: fx.Tensor, out: fx.Tensor, early: fx.Constexpr[str], releases: fx.Constexpr[bool]):
    i = fx.thread_idx.x
    if fx.const_expr(releases):
        fx.launch_dependents()
    fx.prefetch(fx.get_iter(x), 128)
    factor = weight[i]
    value = x[i] if fx.const_expr(early == "load") else None
    if fx.const_expr(early == "store"):
        out[i] = factor
    fx.wait_for_dependencies()
    out[i] = factor * (x[i] if fx.const_expr(value is None) else value)


@flyc.jit
def chain(x, weight, a, b, c, early: fx.Constexpr[str], releases: fx.Constexpr[bool], far: fx.Constexpr[bool]):
    scale(x, weight, a, "", releases).launch(block=32)
    scale(a, weight, b, "", releases).launch(block=32, dependent=True)
    scale(b, a if far else weight, c, early, releases).launch(block=32, dependent=True)


def run(early="", releases=True, far=False):
    x, weight, (a, b, c) = normal(32), normal(32, seed=1), np.full((3, 32), np.nan, np.float32)
    chain(x, weight, a, b, c, early, releases, far)
    np.testing.assert_array_equal(c, x * weight * weight * (x * weight if far else weight))


def test_weights_may_be_read_before_the_wait(target):
    run()


@pytest.mark.parametrize("target", ["sm_90"], indirect=True)
class TestOnTheSimulator:
    @pytest.fixture(autouse=True)
    def _simulated(self, monkeypatch):
        monkeypatch.setenv("FLYDSL_DEVICE", "simulator")

    @pytest.mark.parametrize(("early", "message"), [("load", "from b .* scale_1 may still write"), ("store", "to c ")])
    def test_an_access_before_the_wait_is_a_fault(self, target, early, message):
        with pytest.raises(KernelFault, match=message) as caught:
            run(early)
        assert caught.value.kind == "missing wait" and caught.value.location.file == __file__

    def test_a_kernel_that_releases_early_keeps_older_stores_in_flight(self, target):
        run(releases=False, far=True)
        with pytest.raises(KernelFault, match=r"from a .* scale_0 may still write"):
            run(far=True)

    def test_a_graph_does_not_start_a_hand_written_kernel_early(self, target):
        @flyc.jit
        def launch(x, weight, out, stream: fx.Stream = fx.Stream(None)):
            scale(x, weight, out, "load", True).launch(block=32, stream=stream)

        function = fg.jit(lambda x: fg.kernel_call(launch, x + x, x, out=fg.spec((32,), fg.float32)))
        np.testing.assert_array_equal(function(x := normal(32)), 2 * x * x)

    def test_a_dependent_kernel_has_to_wait(self, target):
        @flyc.kernel
        def forgetful(out: fx.Tensor):
            out[0] = 1.0

        with pytest.raises(ArgumentError, match=r"dependent: forgetful never calls fx\.wait_for_dependencies"):
            flyc.jit(lambda out: forgetful(out).launch(dependent=True))(normal(1))
