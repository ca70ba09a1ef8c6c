"""TMA's im2col mode, against windows that NumPy cuts from padded images."""

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.errors import ArgumentError
from flydsl.expr import nvvm

PIXELS, CHANNELS = 32, 8
pytestmark = pytest.mark.parametrize("target", ["sm_90"])


def launcher(corner, tap, strides=(2, 1), row=CHANNELS):
    @flyc.kernel
    def kernel(atom, out: fx.Tensor):
        shared = fx.SharedAllocator()
        tile = nvvm.allocate_tile(shared, nvvm.swizzled_layout((PIXELS, CHANNELS), fx.Float32), fx.Float32)
        landed, thread = nvvm.allocate_mbarriers(shared), fx.thread_idx.x
        if thread == 0:
            nvvm.mbarrier_init(landed, 1)
            nvvm.fence_mbarrier_init()
        fx.barrier()
        if thread == 0:
            nvvm.mbarrier_arrive(landed, expect_tx=PIXELS * CHANNELS * 4)
            nvvm.im2col_load(atom, corner, tap, tile, landed)
        nvvm.mbarrier_wait(landed, 0)
        out[thread // CHANNELS, thread % CHANNELS] = tile[thread // CHANNELS, thread % CHANNELS]

    @flyc.jit
    def launch(x: fx.Tensor, out: fx.Tensor):
        layout = nvvm.swizzled_layout((PIXELS, row), fx.Float32)
        atom = nvvm.make_im2col_atom(x, layout, lower=(-1, -2), upper=(-1, 0), strides=strides)
        kernel(atom, out).launch(grid=1, block=PIXELS * CHANNELS)

    return launch


def test_a_load_runs_over_lines_and_images_with_zeros_outside(target):
    x = np.random.default_rng(0).standard_normal((2, 5, 4, 12), np.float32)
    launcher((0, 1, 0, 8), (2, 1))(x, out := np.full((PIXELS, CHANNELS), np.nan, np.float32))
    padded = np.pad(x, [(0, 1), (1, 1), (2, 2), (0, 4)])
    taps = padded[:, 2:7:2, 1:7, 8:].reshape(-1, CHANNELS)  # each image has 3 x 6 windows
    np.testing.assert_array_equal(out, taps[8 : 8 + PIXELS])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strides": (9, 1)}, "strides: expected an integer from 1 to 8"),
        ({"tap": (0, 256)}, "tap: expected an integer from 0 to 255"),
        ({"corner": (0, 0, 0)}, "corner, tap: expected 4 and 2"),
        ({"row": 16}, "tile: .* does not have the layout"),
    ],
)
def test_refusals(target, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        launch = launcher(**{"corner": (0, -1, -2, 0), "tap": (0, 0)} | arguments)
        launch(np.zeros((2, 5, 4, 12), np.float32), np.zeros((PIXELS, CHANNELS), np.float32))
